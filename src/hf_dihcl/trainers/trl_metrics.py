"""Keep the meaning of the means that TRL's trainers log, when rows are sampled or run in length groups."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hf_dihcl.losses.forward_pass import ForwardPass
from hf_dihcl.losses.heads import Batch
from hf_dihcl.trainers.data_parallel import DataParallelGroup

# Each sequence's or pair's contribution to the numerator and the denominator of a metric.
type MetricTerms = dict[str, tuple[Tensor, Tensor]]


def is_trl_trainer(trainer: Any) -> bool:
    return hasattr(trainer, "_metrics") and any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)


class TrlMetrics:
    """Sums each metric's terms with the rows' inverse probabilities, as an estimate of the plain run's metric."""

    def __init__(self, trainer: Any, group: DataParallelGroup) -> None:
        self.trainer, self.group = trainer, group
        self._sums: dict[str, Any] = defaultdict(int)
        self._reference_outputs: Any = None
        self._needs_correction = False

    @contextmanager
    def observe_batch(self, group_count: int, is_sampled: bool) -> Iterator[None]:
        """Wrap the passes of one training batch."""

        def record_reference(module: nn.Module, args: Any, outputs: Any) -> None:
            if not torch.is_grad_enabled():
                self._reference_outputs = outputs

        self._needs_correction |= is_sampled or group_count > 1
        with (getattr(self.trainer, "ref_model", None) or self.trainer.model).register_forward_hook(record_reference):
            yield
        self._reference_outputs = None
        for name, reduce in (("min_reward", min), ("max_reward", max)):
            if values := self.trainer._metrics["train"].get(name):
                values[-group_count:] = [reduce(values[-group_count:])]

    @torch.no_grad()
    def record_pass(self, forward_pass: ForwardPass, inverse_probabilities: np.ndarray) -> None:
        outputs, logged_names = forward_pass.outputs, self.trainer._metrics["train"]
        if {"log_probs", "label_mask", "entropy"} <= outputs.keys():
            terms = self._compute_token_terms(forward_pass)
        elif "mean_reward" in logged_names:
            terms = _compute_reward_terms(outputs["logits"].float().flatten())
        else:
            return
        if names := [name for name in terms if name in logged_names]:
            row_weights = torch.from_numpy(inverse_probabilities).to(forward_pass.loss.device, non_blocking=True)
            for name in names:
                values = torch.stack([each.float() for each in terms[name]]).view(2, -1, len(row_weights))
                self._sums[name] = self._sums[name] + (values * row_weights).sum((1, 2))

    def correct_metrics(self) -> None:
        """Replace the trainer's values for the interval that it is about to log. Every process must call this."""
        sums, self._sums = self._sums, defaultdict(int)
        needs_correction, self._needs_correction = self._needs_correction, False
        own_sums = dict(zip(sums, torch.stack(list(sums.values())).cpu().numpy(), strict=True)) if sums else {}
        flags, all_sums = zip(*self.group.gather((needs_correction, own_sums)), strict=True)
        if not any(flags):
            return
        metrics = self.trainer._metrics["train"]
        for name in sums:
            numerator, denominator = np.sum([each[name] for each in all_sums], 0)
            if denominator:
                metrics[name] = [float(numerator / denominator)]
        if "rewards/chosen" in sums and "rewards/rejected" in sums and "rewards/margins" in metrics:
            metrics["rewards/margins"] = [metrics["rewards/chosen"][0] - metrics["rewards/rejected"][0]]

    def _compute_token_terms(self, forward_pass: ForwardPass) -> MetricTerms:
        outputs, inputs, layout = forward_pass.outputs, forward_pass.inputs, forward_pass.layout
        mask, row_count = outputs["label_mask"].bool(), layout.row_count

        def sum_tokens(values: Tensor) -> Tensor:
            return layout.sum_rows(values.float().where(mask, 0))

        counts = sum_tokens(mask)
        is_paired = len(counts) == 2 * row_count
        is_chosen = torch.arange(len(counts), device=mask.device) < row_count
        if "label" in inputs:
            is_chosen = torch.as_tensor(inputs["label"], device=mask.device).bool()
        terms = {"entropy": (sum_tokens(outputs["entropy"]), counts)}
        if "is_top1" in outputs:
            terms["mean_token_accuracy"] = sum_tokens(outputs["is_top1"]) * is_chosen, counts * is_chosen
        if "mean_logits" not in outputs or not hasattr(self.trainer, "beta"):
            return terms

        token_weights = torch.ones_like(mask)
        if is_paired and (tail_weight := self.trainer.ld_alpha) is not None:
            shared_lengths = counts.view(2, -1).amin(0).repeat(2)
            token_weights = torch.where(mask.cumsum(1) > shared_lengths[:, None], tail_weight, 1.0)
        log_probs, logits = sum_tokens(outputs["log_probs"] * token_weights), sum_tokens(outputs["mean_logits"])
        reference = _get_stored_reference(inputs)
        if reference is None:
            reference = sum_tokens(self._reference_outputs.log_probs[:, -mask.shape[1] :] * token_weights)
        rewards = self.trainer.beta * (log_probs - reference)
        for side, is_on_side in (("chosen", is_chosen), ("rejected", ~is_chosen)):
            terms[f"logits/{side}"] = logits * is_on_side, counts * is_on_side
            terms[f"logps/{side}"] = log_probs * is_on_side, is_on_side
            terms[f"rewards/{side}"] = rewards * is_on_side, is_on_side
        return terms | ({"rewards/accuracies": _compute_reward_terms(rewards)["accuracy"]} if is_paired else {})


def _get_stored_reference(inputs: Batch) -> Tensor | None:
    """Return each sequence's log-probability under the reference model, if it was computed before training."""
    if "ref_chosen_logps" in inputs:
        return torch.cat([inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]])
    return inputs.get("ref_logps")


def _compute_reward_terms(rewards: Tensor) -> MetricTerms:
    """`rewards` holds those of the chosen sequences, followed by those of the rejected ones."""
    chosen, rejected = rewards.chunk(2)
    values = {"accuracy": chosen > rejected, "margin": chosen - rejected, "mean_reward": rewards}
    return {name: (each, torch.ones_like(each)) for name, each in values.items()}
