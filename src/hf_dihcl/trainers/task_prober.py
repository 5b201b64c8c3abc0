"""Measure each task on its held-out rows: the loss, the loss with shuffled labels, and the gradient's direction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from hf_dihcl.losses.heads import IGNORE_INDEX
from hf_dihcl.syllabus.held_out import TaskMeasurements
from hf_dihcl.trainers.data_parallel import DataParallelGroup
from hf_dihcl.trainers.model_profile import is_model_sharded, unwrap_model
from hf_dihcl.trainers.padding_check import disable_dropout, preserve_attributes
from hf_dihcl.trainers.task_rows import IndexedRows, StreamedRows
from hf_dihcl.utils.random_state import preserve_random_state, seed_random_state

# Gradients are compared on the last layers, which hold this share of the trainable weights apart from embeddings.
COMPARED_WEIGHT_SHARE = 1 / 3
# For labels that are noise, the loss's relative change under shuffling has about this deviation for one label.
SHUFFLING_DEVIATION = 0.7
# Where shuffling changes a smaller share of the labels, as in a task of one class, it cannot reveal noise.
MIN_SHUFFLED_SHARE = 0.25
# Keeps small gradients above the smallest float16.
LOSS_SCALE = 256


@dataclass
class ProbeBatch:
    """Collated held-out rows of a task.

    Attributes:
        label_count: The number of rows, or of their tokens if the labels are tokens.
        cost: The cost of a full batch of these rows.
        shuffled_inputs: `inputs` with the labels of other rows or tokens, or None if that would change too few.
    """

    task_index: int
    inputs: Any
    label_count: int
    cost: float
    shuffled_inputs: Any = None


@contextmanager
def enter_measurement(trainer: Any) -> Iterator[nn.Module]:
    """Yield the model without dropout. The random state and the trainer's own metrics are restored afterwards."""
    model = trainer.model_wrapped
    if not is_model_sharded(trainer):
        model = unwrap_model(model)
    try:
        with disable_dropout(model), preserve_attributes(trainer), preserve_random_state(trainer.args.device):
            yield model
    finally:
        for module in model.modules():
            # No backward pass follows to release the gathered weights, so they would be used after the next update.
            if isinstance(module, FSDPModule):
                module.reshard()


def collate_probe(
    task_index: int,
    rows: IndexedRows | StreamedRows,
    collator: Callable[[Any], Any],
    batch_size: int,
    cost_func: Callable[[Any], float],
) -> list[ProbeBatch]:
    """Return the held-out rows in batches of at most `batch_size`, which are the same whenever they are built."""

    def collate_rows(positions: np.ndarray) -> Any:
        with seed_random_state([rows.seed, int(positions[0])]):
            source = rows.read_held_out_rows(positions)
            return collator(list(map(copy, source)) if isinstance(source, list) else source)

    batches, batch_count = [], -(-rows.held_out_count // batch_size)
    for positions in np.array_split(np.arange(rows.held_out_count), batch_count) if batch_count else ():
        inputs, cost = collate_rows(positions), cost_func(collate_rows(np.resize(positions, batch_size)))
        label_count = int(inputs["labels"].ne(IGNORE_INDEX).sum()) if _has_token_labels(inputs) else len(positions)
        batches.append(ProbeBatch(task_index, inputs, label_count, cost))
    results = [_shuffle_labels(x.inputs, batches[index - 1].inputs) for index, x in enumerate(batches)]
    if results and np.mean([share for _, share in results]) >= MIN_SHUFFLED_SHARE:
        for batch, (shuffled_inputs, _) in zip(batches, results, strict=True):
            batch.shuffled_inputs = shuffled_inputs
    return batches


@dataclass
class TaskProber:
    """Divides the probe batches among the processes, each of which runs the same number of passes.

    Attributes:
        batches: The batches of all tasks.
        target_batches: The target's batches, if gradients are to be compared with the target's.
        compute_loss: Takes the model and a batch on the CPU.
    """

    trainer: Any
    group: DataParallelGroup
    task_count: int
    batches: list[ProbeBatch]
    target_batches: list[ProbeBatch]
    compute_loss: Callable[[nn.Module, Any], Tensor]

    def measure_tasks(self, shuffles_labels: bool, sampled_batches: list[ProbeBatch]) -> TaskMeasurements:
        """Return one round. Every process must call this.

        Args:
            shuffles_labels: Whether to measure the significances too.
            sampled_batches: For each of `batches`, the rows of its task whose gradient is compared with the target's.
        """
        size, batches = self.group.size, self.batches
        numbers, own_rows = range(self.group.index, len(batches) + -len(batches) % size, size), []
        with enter_measurement(self.trainer) as model:
            parameters = _select_last_parameters(model) if self.target_batches else []
            direction = sum(self._compute_gradient(model, x.inputs, parameters) for x in self.target_batches)
            for index in (number % len(batches) for number in numbers):
                batch, values = batches[index], torch.full((3,), torch.nan, device=self.trainer.args.device)
                if parameters and batch.task_index != self.target_batches[0].task_index:
                    gradient = self._compute_gradient(model, sampled_batches[index].inputs, parameters)
                    values[2] = torch.cosine_similarity(gradient, torch.as_tensor(direction), dim=0)
                with torch.no_grad():
                    values[0] = self.compute_loss(model, batch.inputs)
                    if shuffles_labels:
                        values[1] = self.compute_loss(model, batch.shuffled_inputs or batch.inputs)
                own_rows.append(values)
        table = np.stack(self.group.gather(torch.stack(own_rows).cpu().numpy()), 1).reshape(-1, 3)[: len(batches)]
        return self._summarize(table.astype(np.float64))

    @torch.enable_grad()
    def _compute_gradient(self, model: nn.Module, inputs: Any, parameters: list[nn.Parameter]) -> Tensor:
        """Return a multiple of the loss's gradient as one vector."""
        loss = self.compute_loss(model, inputs)
        gradients = torch.autograd.grad(LOSS_SCALE * loss, parameters, materialize_grads=True)
        return torch.cat([each.flatten().to(loss) for each in gradients]).nan_to_num_(0.0, 0.0, 0.0)

    def _summarize(self, table: np.ndarray) -> TaskMeasurements:
        tasks = np.array([batch.task_index for batch in self.batches])
        counts = np.array([batch.label_count for batch in self.batches])
        table[[batch.shuffled_inputs is None for batch in self.batches], 1] = np.nan
        costs = np.array([batch.cost for batch in self.batches], float)

        def average_batches(values: np.ndarray) -> np.ndarray:
            weights = counts * np.isfinite(values)
            sums, totals = (np.bincount(tasks, x, self.task_count) for x in (weights * np.nan_to_num(values), weights))
            return np.divide(sums, totals, np.full(self.task_count, np.nan), where=totals > 0)

        losses, shuffled_losses, alignments = map(average_batches, table.T)
        changes = (shuffled_losses - losses) / np.maximum(np.abs(shuffled_losses), 1e-30)
        significances = changes * np.sqrt(np.bincount(tasks, counts, self.task_count)) / SHUFFLING_DEVIATION
        return TaskMeasurements(losses, significances, alignments, average_batches(costs))


def _has_token_labels(inputs: Any) -> bool:
    labels, tokens = inputs.get("labels"), inputs.get("input_ids")
    is_aligned = isinstance(labels, Tensor) and isinstance(tokens, Tensor) and labels.shape == tokens.shape
    return is_aligned and "decoder_input_ids" not in inputs and not labels.is_floating_point()


def _shuffle_labels(inputs: Any, other_inputs: Any) -> tuple[Any, float]:
    """Return a copy of `inputs` in which each label is another token's or row's, and the share that this changes.

    A single row takes the labels of `other_inputs`. If there are none to take, the copy is None.
    """
    shuffled, labels = copy(inputs), inputs.get("labels")
    if not (isinstance(labels, Tensor) and labels.ndim) or "shift_labels" in inputs:
        return None, 0.0
    if _has_token_labels(inputs):
        values = labels[is_valid := labels != IGNORE_INDEX]
        permuted = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
        shuffled["labels"] = labels.masked_scatter(is_valid, permuted)
        return shuffled, int((permuted != values).sum()) / max(len(values), 1)
    donor = inputs if len(labels) > 1 else other_inputs
    shuffled.update({key: x.roll(1, 0) for key, x in donor.items() if key.startswith(("labels", "decoder_"))})
    if shuffled["labels"].shape != labels.shape:  # only a decoder's labels have a length of their own
        return (shuffled, 1.0) if "decoder_input_ids" in inputs else (None, 0.0)
    return shuffled, float((shuffled["labels"] != labels).reshape(len(labels), -1).any(1).float().mean())


def _select_last_parameters(model: nn.Module) -> list[nn.Parameter]:
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    trainable = [each for each in model.parameters() if each.requires_grad][::-1]
    parameters = [each for each in trainable if each not in embeddings] or trainable
    totals = list(accumulate(each.numel() for each in parameters))
    return parameters[: int(np.searchsorted(totals, COMPARED_WEIGHT_SHARE * totals[-1])) + 1]
