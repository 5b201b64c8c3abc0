"""The standard losses, unreduced. A head maps the outputs and inputs of a batch to the terms of its loss."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

IGNORE_INDEX = -100
# Logits are read in chunks of this many elements, so that a large vocabulary needs no second copy of them. Each
# chunk costs several kernel launches, so their number is limited too.
CHUNK_SIZE, MAX_CHUNK_COUNT = 2**21, 32
# The class of a row's worst token is kept if it fits the two bytes that the scores have for it.
MAX_TARGET_CLASS_COUNT = 2**15

type Batch = Mapping[str, Any]


@dataclass
class LossTerms:
    """The terms of a loss: one per row, token or pixel. All tensors but `sources` have one shape, batch first."""

    loss: Tensor
    sources: tuple[Tensor, ...]  # the model outputs that the loss is computed from
    gradient_norm: Tensor  # of each term, with respect to the sources
    is_valid: Tensor | None = None  # False for ignored terms
    probability: Tensor | None = None  # of the target, if the loss is a log-probability
    is_correct: Tensor | None = None
    target_classes: Tensor | None = None  # of each term, in multi-label and token classification
    first_position: Tensor | int = 0  # the position in its row, without padding, of the token that term 0 predicts
    # Single-label classification only:
    label: Tensor | None = None
    top_other_class: Tensor | None = None
    margin: Tensor | None = None  # the label's logit minus that of `top_other_class`
    confidence: Tensor | None = None
    label_rank: Tensor | None = None


type Head = Callable[[Batch, Batch], LossTerms]


def _compute_cross_entropy(logits: Tensor, labels: Tensor, saved_log_probs: Tensor | None = None) -> LossTerms:
    """Return the cross-entropy over the last axis. Labels that are no class, such as -100 and 255, are ignored."""
    class_count = logits.shape[-1]
    labels = labels.to(logits.device, torch.long)
    targets = labels.clamp(0, class_count - 1)
    chunks: Iterable[Tensor]
    if saved_log_probs is None:
        chunk_length = max(1, CHUNK_SIZE // class_count, -(-labels.numel() // MAX_CHUNK_COUNT))
        chunks = (x.log_softmax(-1, dtype=torch.float32) for x in logits.reshape(-1, class_count).split(chunk_length))
    else:
        chunk_length, chunks = len(saved_log_probs), [saved_log_probs]
    results = []
    for log_probs, target_indices in zip(chunks, targets.reshape(-1, 1).split(chunk_length), strict=True):
        target_log_probs = log_probs.gather(-1, target_indices)[:, 0]
        results.append((target_log_probs, target_log_probs >= log_probs.amax(-1)))
    target_log_probs, is_correct = (torch.cat(parts).view(labels.shape) for parts in zip(*results, strict=True))
    return _build_log_prob_terms(target_log_probs, (logits,), targets == labels, is_correct)


def _build_log_prob_terms(
    log_probs: Tensor, sources: tuple[Tensor, ...], is_valid: Tensor, is_correct: Tensor | None
) -> LossTerms:
    # 1 - p is within a factor of √2 of the gradient norm, and needs no further pass over the vocabulary.
    return LossTerms(-log_probs, sources, -log_probs.detach().expm1(), is_valid, log_probs.detach().exp(), is_correct)


def compute_single_label_loss(outputs: Batch, inputs: Batch) -> LossTerms:
    logits = outputs["logits"]
    labels = inputs["labels"].to(logits.device, torch.long).reshape(-1)
    terms = _compute_cross_entropy(logits, labels)
    targets, scores = labels.clamp(0, logits.shape[1] - 1)[:, None], logits.detach().float()
    top_other_logits, terms.top_other_class = scores.scatter(1, targets, -torch.inf).max(1)
    label_logits, probabilities = scores.gather(1, targets), scores.softmax(1)
    terms.label, terms.margin = labels, label_logits[:, 0] - top_other_logits
    terms.confidence, terms.label_rank = probabilities.amax(1), (scores > label_logits).sum(1)
    terms.gradient_norm = probabilities.scatter(1, targets, terms.gradient_norm[:, None]).norm(dim=1)
    return terms


def compute_soft_label_loss(outputs: Batch, inputs: Batch) -> LossTerms:
    logits = outputs["logits"]
    targets = inputs["labels"].to(logits.device, torch.float32)
    loss = functional.cross_entropy(logits.float(), targets, reduction="none")
    divergence = (loss + torch.xlogy(targets, targets).sum(1)).clamp(min=0)
    gradient_norm = (logits.detach().float().softmax(1) - targets).norm(dim=1)
    is_correct = logits.argmax(1) == targets.argmax(1)
    return LossTerms(loss, (logits,), gradient_norm, probability=(-divergence).exp(), is_correct=is_correct)


def compute_multi_label_loss(outputs: Batch, inputs: Batch) -> LossTerms:
    logits = outputs["logits"]
    targets = inputs["labels"].to(logits.device, torch.float32).reshape(logits.shape)
    loss = functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none")
    divergence = (loss + torch.xlogy(targets, targets) + torch.xlogy(1 - targets, 1 - targets)).clamp(min=0)
    gradient_norm = (1 / (1 + (-logits.detach().float()).exp()) - targets).abs()
    is_correct = (logits > 0) == (targets > 0.5)
    terms = LossTerms(loss, (logits,), gradient_norm, probability=(-divergence).exp(), is_correct=is_correct)
    return replace(terms, target_classes=torch.arange(loss.shape[-1], device=loss.device).expand_as(loss))


def compute_regression_loss(outputs: Batch, inputs: Batch) -> LossTerms:
    logits = outputs["logits"]
    errors = logits.float() - inputs["labels"].to(logits.device, torch.float32).reshape(logits.shape)
    return LossTerms(errors.square(), (logits,), 2 * errors.detach().abs())


def compute_token_loss(outputs: Batch, inputs: Batch, shift: bool) -> LossTerms:
    logits, labels = outputs["logits"], inputs["labels"]
    first_position = int(shift) + labels.shape[1] - logits.shape[1] - _find_first_columns(inputs, logits)
    if shift and inputs.get("shift_labels") is not None:
        labels, shift = inputs["shift_labels"], False
    # Prompt tuning prepends unlabelled positions. The labels are padded, because slicing would copy the logits.
    labels = functional.pad(labels, (logits.shape[1] - labels.shape[1], int(shift)), value=IGNORE_INDEX)
    labels = labels[:, int(shift) :].to(logits.device)
    terms = _compute_cross_entropy(logits, labels, outputs.get("saved_log_probs"))
    target_classes = labels if logits.shape[-1] <= MAX_TARGET_CLASS_COUNT else None
    return replace(terms, target_classes=target_classes, first_position=first_position)


def _find_first_columns(inputs: Batch, output: Tensor) -> Tensor | int:
    """Return the column of each row's first token in the labels. An encoder's mask does not describe those."""
    mask, labels = inputs.get("attention_mask"), inputs.get("labels")
    if not (isinstance(mask, Tensor) and isinstance(labels, Tensor)):
        return 0
    if mask.shape == labels.shape or "logits_to_keep" in inputs:
        return mask.to(output.device, torch.int32).argmax(1) - (mask.shape[1] - labels.shape[1])
    return 0


def compute_fused_token_loss(outputs: Batch, inputs: Batch) -> LossTerms:
    """Read TRL's fused language-model head, which returns each label's log-probability and no logits."""
    log_probs = outputs["log_probs"]
    terms = _build_log_prob_terms(log_probs, (log_probs,), outputs["label_mask"].bool(), outputs.get("is_top1"))
    return replace(terms, first_position=1 - _find_first_columns(inputs, log_probs))


def compute_answer_span_loss(outputs: Batch, inputs: Batch) -> LossTerms:
    sources = outputs["start_logits"], outputs["end_logits"]
    positions = torch.stack([inputs["start_positions"].reshape(-1), inputs["end_positions"].reshape(-1)], 1)
    return replace(_compute_cross_entropy(torch.stack(sources, 1), positions.clamp(min=0)), sources=sources)


def compute_segmentation_loss(outputs: Batch, inputs: Batch, ignore_index: int) -> LossTerms:
    logits, labels = outputs["logits"], inputs["labels"]
    upsampled = functional.interpolate(logits.float(), size=labels.shape[-2:], mode="bilinear", align_corners=False)
    labels = labels.to(logits.device, torch.long)
    if logits.shape[1] == 1:
        # These models keep ignored pixels in the mean, at a loss of 0, which a saturated logit reproduces.
        saturated = upsampled[:, 0].masked_fill((labels < 0) | (labels == ignore_index), -1e4)
        terms = compute_multi_label_loss({"logits": saturated}, {"labels": (labels == 1) & (ignore_index != 1)})
    else:
        terms = _compute_cross_entropy(upsampled.movedim(1, -1), labels.masked_fill(labels == ignore_index, -1))
    return replace(terms, sources=(logits,))


def list_candidate_heads(outputs: Batch, inputs: Batch, config: Any, is_causal: bool) -> list[Head]:
    """Return every head that fits the shapes of the batch, the most probable first."""
    if "start_logits" in outputs and "start_positions" in inputs:
        return [compute_answer_span_loss]
    if "log_probs" in outputs and "label_mask" in outputs:
        return [compute_fused_token_loss]
    logits, labels = outputs.get("logits"), inputs.get("labels")
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor) and logits.shape[:1] == labels.shape[:1]):
        return []
    heads: list[Head] = []
    if logits.ndim == 4 and labels.ndim == 3:
        ignore_index = getattr(config, "semantic_loss_ignore_index", getattr(config, "loss_ignore_index", 255))
        heads.append(partial(compute_segmentation_loss, ignore_index=ignore_index))
    if logits.numel() == labels.numel():
        is_regression = getattr(config, "problem_type", None) == "regression" or logits.numel() == len(logits)
        heads += [compute_regression_loss, compute_multi_label_loss][:: 1 if is_regression else -1]
        if logits.ndim == 2 and logits.shape == labels.shape:
            heads.append(compute_soft_label_loss)
    elif not labels.is_floating_point():
        if logits.ndim == 2 and labels.numel() == len(logits):
            heads.append(compute_single_label_loss)
        if logits.ndim == 3 and labels.ndim == 2 and labels.shape[1] <= logits.shape[1]:
            heads += [partial(compute_token_loss, shift=shift) for shift in (is_causal, not is_causal)]
    return heads
