"""The optimizer steps that are run in place of the plain run's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.scores.measurements import Normalization
from hf_dihcl.utils.state import StateDict

# BatchNorm and `squeeze()` fail on one row, so a smaller batch is filled with unsampled rows of weight 0.
MIN_BATCH_SIZE = 2


@dataclass(slots=True)
class WeightedBatch:
    """One process's batch. The arrays have shape `(row_count,)`.

    Attributes:
        indices: Dataset indices.
        weights: Factors on the rows' losses, under the loss's own normalization. None if all are 1.
        inverse_probabilities: The number of plain visits that each row represents. None if all are 1.
        logged_weights: Factors that replace `weights` in the logged loss, or None.
    """

    indices: np.ndarray
    weights: np.ndarray | None = None
    inverse_probabilities: np.ndarray | None = None
    logged_weights: np.ndarray | None = None


@dataclass(slots=True)
class Step:
    """The work at one position of the plain run.

    Attributes:
        batches: Ordered by accumulation index, then by process. Empty if the position is merged into an earlier step.
        loss_scale: The factor on the whole loss of each batch.
        update_scale: The factor on the learning rate and the weight decay: √k for a step that replaces k plain ones.
            `loss_scale` includes the same factor, which must be removed from the loss that is logged.
        skipped_tokens: The tokens that are not trained on, in the window that this step starts.
        variance_limit: If positive, each batch is scored and sampled again. See `SecondSampling`.
    """

    batches: list[WeightedBatch]
    loss_scale: float = 1.0
    update_scale: float = 1.0
    skipped_tokens: float = 0.0
    variance_limit: float = 0.0


def build_plain_steps(order: EpochOrder) -> list[Step]:
    """Return the steps of `order`, unchanged."""
    batches = [WeightedBatch(order.get_batch(index)) for index in range(order.batch_count)]
    return [
        Step(batches[start : start + order.batches_per_step])
        for start in range(0, len(batches), order.batches_per_step)
    ]


@dataclass
class WindowSample:
    """A sample of the visits in `order`. The arrays line up with `order.indices`.

    Attributes:
        target_counts: Each row's contribution to the denominator of the loss.
        sample_weights: Factors that change the objective, or None.
        token_counts: If given, the processes get similar numbers of tokens in each step.
    """

    order: EpochOrder
    probabilities: np.ndarray
    is_sampled: np.ndarray
    target_counts: np.ndarray
    normalization: Normalization
    sample_weights: np.ndarray | None = None
    token_counts: np.ndarray | None = None

    def build_smaller_steps(self) -> list[Step]:
        """Return one step for each plain step, with those of its rows that were sampled."""
        steps, start, coefficients = [], 0, self._compute_coefficients()
        for index in range(self.order.step_count):
            plain_step = self.order.slice_steps(index, index + 1)
            candidates, start = start + np.arange(len(plain_step.indices)), start + len(plain_step.indices)
            if plain_step.has_uniform_batches:
                is_sampled = self.is_sampled[candidates]
                batches = self._split_evenly(candidates[is_sampled], candidates[~is_sampled], plain_step)
            else:
                batches = self._thin_batches(np.split(candidates, plain_step.offsets[1:-1]))
            steps.append(self._build_step(batches, coefficients, plain_step.batch_count, merged_count=1))
        return steps

    def build_merged_steps(self, step_count: int) -> list[Step]:
        """Return `step_count` steps that share the sampled rows, spaced evenly among empty ones.

        A step that replaces k plain ones has the sum of their gradients divided by √k, and √k times the learning rate.
        That is the linear scaling rule for SGD and the square root rule for Adam, and it keeps the noise in the
        gradient, which clipping and Adam's second moment depend on, at the plain run's level.
        """
        coefficients, plain_step, steps = self._compute_coefficients(), self.order.slice_steps(0, 1), []
        sampled, others = np.flatnonzero(self.is_sampled), np.flatnonzero(~self.is_sampled)
        for positions in np.array_split(sampled, step_count):
            batches = self._split_evenly(positions, others, plain_step)
            steps.append(
                self._build_step(batches, coefficients, plain_step.batch_count, self.order.step_count / step_count)
            )
        return _space_steps(steps, self.order.step_count)

    def _compute_coefficients(self) -> np.ndarray:
        """Return the factor on each row's summed loss that gives, in expectation, its factor in the plain run."""
        coefficients = (
            self.is_sampled * (1 if self.sample_weights is None else self.sample_weights) / self.probabilities
        )
        if self.normalization is Normalization.NONE:
            return coefficients
        groups = self.order.get_batch_numbers()
        if self.normalization is Normalization.STEP:
            groups //= self.order.batches_per_step
        denominators = np.bincount(groups, self.target_counts)
        return coefficients / np.where(denominators > 0, denominators, 1)[groups]

    def _build_step(
        self, batches: list[np.ndarray], coefficients: np.ndarray, plain_batch_count: int, merged_count: float
    ) -> Step:
        # Terms of the loss that belong to no row are added once a batch, so the scale restores their plain total.
        plain_batches_per_batch = merged_count * plain_batch_count / len(batches)
        denominators = [self.target_counts[batch].sum() for batch in batches]
        if self.normalization is not Normalization.BATCH:
            denominators = [sum(denominators) if self.normalization is Normalization.STEP else 1] * len(batches)
        weighted_batches = []
        for batch, denominator in zip(batches, denominators, strict=True):
            weights = coefficients[batch] * ((denominator or 1) / plain_batches_per_batch)
            inverse_probabilities = self.is_sampled[batch] / self.probabilities[batch]
            weighted_batches.append(
                WeightedBatch(
                    self.order.indices[batch], weights.astype(np.float32), inverse_probabilities.astype(np.float32)
                )
            )
        update_scale = merged_count**0.5
        return Step(weighted_batches, plain_batches_per_batch / update_scale, update_scale)

    def _split_evenly(self, sampled: np.ndarray, others: np.ndarray, plain_step: EpochOrder) -> list[np.ndarray]:
        """Split a step's rows into as few batches as possible, as many for each process, none above the plain size."""
        batch_size, process_count = int(plain_step.offsets[1]), plain_step.process_count
        batch_count = process_count * -(-len(sampled) // (batch_size * process_count))
        missing_count = max(batch_count * min(MIN_BATCH_SIZE, batch_size) - len(sampled), 0)
        positions = np.concatenate([sampled, others[:missing_count]])
        if self.token_counts is None or process_count == 1:
            return np.array_split(positions, batch_count)
        return [positions[each] for each in balance_batches(self.token_counts[positions], batch_count)]

    def _thin_batches(self, plain_batches: list[np.ndarray]) -> list[np.ndarray]:
        """Keep each sampled row in its plain batch, whose size may be all that its rows' lengths leave memory for."""
        sizes, process_count = (
            np.array([self.is_sampled[batch].sum() for batch in plain_batches]),
            self.order.process_count,
        )
        batch_count = process_count * -(-np.count_nonzero(sizes) // process_count)
        return [
            plain_batches[index][np.argsort(~self.is_sampled[plain_batches[index]], kind="stable")][
                : max(sizes[index], MIN_BATCH_SIZE)
            ]
            for index in np.sort(np.argsort(-sizes, kind="stable")[:batch_count])
        ]


def sample_whole_steps(order: EpochOrder, step_count: int, rng: np.random.Generator) -> list[Step]:
    """Return `step_count` of the plain steps, chosen uniformly, each of which replaces an equal share of them.

    This is unbiased for any loss, and needs to know nothing about the rows.
    """
    merged_count, plain_steps = order.step_count / step_count, build_plain_steps(order)
    steps = [plain_steps[index] for index in ((rng.random() + np.arange(step_count)) * merged_count).astype(int)]
    for step in steps:
        step.loss_scale = step.update_scale = merged_count**0.5
        for batch in step.batches:
            batch.inverse_probabilities = np.full(len(batch.indices), merged_count, np.float32)
    return _space_steps(steps, order.step_count)


def _space_steps(steps: list[Step], position_count: int) -> list[Step]:
    """Space `steps` evenly among empty ones, starting with the first position."""
    spaced_steps = [Step([]) for _ in range(position_count)]
    for index, step in enumerate(steps):
        spaced_steps[index * position_count // len(steps)] = step
    return spaced_steps


def balance_batches(token_counts: np.ndarray, batch_count: int) -> list[np.ndarray]:
    """Return the positions of each batch's rows. Sizes differ by at most one row, and token totals are similar."""
    order, totals = np.argsort(-token_counts, kind="stable"), np.zeros(batch_count)
    batch_numbers = np.empty(len(order), np.intp)
    # In each round, the longest remaining row goes to the batch with the fewest tokens.
    for positions in np.split(order, range(batch_count, len(order), batch_count)):
        batch_numbers[positions] = numbers = np.argsort(totals, kind="stable")[: len(positions)]
        totals[numbers] += token_counts[positions]
    return np.split(np.argsort(batch_numbers, kind="stable"), np.bincount(batch_numbers).cumsum()[:-1])


def pack_steps(steps: Sequence[Step]) -> StateDict:
    """Return `steps`, without any `logged_weights`, as flat arrays. NaN stands for an array that is None."""
    batches = [batch for step in steps for batch in step.batches]
    values = [(step.loss_scale, step.update_scale, step.skipped_tokens, step.variance_limit) for step in steps]

    def concatenate_field(name: str, dtype: type) -> np.ndarray:
        arrays = (np.full(len(x.indices), np.nan) if getattr(x, name) is None else getattr(x, name) for x in batches)
        return np.concatenate([np.zeros(0, dtype), *arrays], dtype=dtype)

    return {
        "indices": concatenate_field("indices", np.int64),
        "weights": concatenate_field("weights", np.float32),
        "inverse_probabilities": concatenate_field("inverse_probabilities", np.float32),
        "row_counts": np.array([len(batch.indices) for batch in batches], np.int64),
        "batch_counts": np.array([len(step.batches) for step in steps], np.int64),
        "values": np.array(values, float).reshape(-1, 4),
    }


def unpack_steps(arrays: Mapping[str, Any]) -> list[Step]:
    """Return the steps that `pack_steps` made `arrays` from."""
    offsets = arrays["row_counts"].cumsum()
    columns = (np.split(arrays[name], offsets)[:-1] for name in ("indices", "weights", "inverse_probabilities"))
    batches = (
        WeightedBatch(indices, *(None if np.isnan(values[0]) else values for values in optional))
        for indices, *optional in zip(*columns, strict=True)
    )
    return [
        Step([next(batches) for _ in range(batch_count)], *values)
        for batch_count, values in zip(arrays["batch_counts"], arrays["values"].tolist(), strict=True)
    ]
