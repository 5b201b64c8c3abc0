"""Buffer measurements on the device until they are needed, then share them between processes."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from hf_dihcl.losses.row_losses import LazyMeasurements
from hf_dihcl.scores.measurements import unpack_measurements
from hf_dihcl.trainers.data_parallel import DataParallelGroup

# Measurements are copied to the CPU at least once in this many passes.
MAX_BUFFERED_PASSES = 512


@dataclass(slots=True)
class RecordedPass:
    """The rows of one forward pass. The arrays have shape `(row_count,)`, and an index of -1 is an unknown row.

    Attributes:
        scores: If the batch was scored, the `scores` of `ImportanceCurriculum.record_scoring`.
    """

    indices: np.ndarray
    inverse_probabilities: np.ndarray
    token_counts: np.ndarray
    measurements: LazyMeasurements
    scores: np.ndarray | None = None
    step: int = 0


@dataclass
class Visits:
    """The arguments of `Curriculum.record_visits`, the `scores` or -1, and the checksums of the rows that were read."""

    indices: np.ndarray
    table: np.ndarray
    inverse_probabilities: np.ndarray
    scores: np.ndarray
    checksum_indices: np.ndarray
    checksums: np.ndarray


class Recorder:
    """A step's passes count only once they are committed, so a checkpoint never holds part of a step."""

    def __init__(self, group: DataParallelGroup) -> None:
        self.group = group
        self.open_passes: list[RecordedPass] = []
        self._device_buffer: list[RecordedPass] = []
        self._cpu_buffer: list[tuple[np.ndarray, ...]] = []
        self._checksums: list[tuple[np.ndarray, np.ndarray]] = []

    def add_checksums(self, indices: np.ndarray, checksums: np.ndarray | None) -> None:
        if checksums is not None and len(checksums) == len(indices):
            self._checksums.append((indices, checksums))

    def commit(self, step: int) -> None:
        """Accept the open passes as those of `step`."""
        for recorded_pass in self.open_passes:
            recorded_pass.step = step
        self._device_buffer += self.open_passes
        self.open_passes = []
        if len(self._device_buffer) >= MAX_BUFFERED_PASSES:
            self._flush_to_cpu()

    def exchange(self) -> Visits | None:
        """Return what all processes committed since the last call, in step order. Every process must call this."""
        self._flush_to_cpu()
        gathered = self.group.gather((self._cpu_buffer, self._checksums))
        self._cpu_buffer, self._checksums = [], []
        if not (parts := [part for buffer, _ in gathered for part in buffer]):
            return None
        steps, indices, *columns = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(steps, kind="stable")
        order = order[indices[order] >= 0]
        checksums = [part for _, buffer in gathered for part in buffer] or [(indices[:0], indices[:0])]
        return Visits(
            indices[order],
            *(column[order] for column in columns),
            *map(np.concatenate, zip(*checksums, strict=True)),
        )

    def _flush_to_cpu(self) -> None:
        # Logits of different widths, as in multiple choice, cannot be concatenated.
        for (build, _), group in groupby(
            self._device_buffer, lambda x: (x.measurements.build, [each.shape[1:] for each in x.measurements.tensors])
        ):
            passes = list(group)
            tensors = map(torch.cat, zip(*(each.measurements.tensors for each in passes), strict=True))
            table = build(*tensors).cpu().numpy()
            unpack_measurements(table).token_count[:] = np.concatenate([each.token_counts for each in passes])
            steps = np.repeat([each.step for each in passes], [len(each.indices) for each in passes])
            indices = np.concatenate([each.indices for each in passes])
            inverse_probabilities = np.concatenate([each.inverse_probabilities for each in passes])
            scores = np.concatenate([np.full(len(x.indices), -1) if x.scores is None else x.scores for x in passes])
            self._cpu_buffer.append((steps, indices, table, inverse_probabilities, scores))
        self._device_buffer = []
