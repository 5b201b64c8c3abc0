"""Fit a stream's windows into Trainer's loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers.trainer_utils import has_length
from xxhash import xxh3_64_intdigest

from hf_dihcl.checkpoint.row_hasher import RowHasher, get_row_columns
from hf_dihcl.checkpoint.table import SourceRows
from hf_dihcl.sampling.importance_curriculum import MAX_WINDOW_STEPS, MIN_WINDOW_STEPS
from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.sampling.steps import Step
from hf_dihcl.sampling.stream_curriculum import StreamCurriculum
from hf_dihcl.scores.run_scores import RunScores
from hf_dihcl.trainers.collation import BatchInfo
from hf_dihcl.trainers.curriculum_drivers import CurriculumDriver, RunSetup, ScoringFunc
from hf_dihcl.trainers.row_identities import RowIdentities
from hf_dihcl.trainers.step_loader import PROBE_ROW_COUNT, StepLoader
from hf_dihcl.trainers.stream_identities import StreamIdentities
from hf_dihcl.trainers.stream_reader import StreamBatch, StreamReader
from hf_dihcl.utils.random_state import seed_random_state
from hf_dihcl.utils.state import StateDict

# A window is held in memory, so it has about this many rows, within the limits on its steps.
WINDOW_ROW_COUNT = 2048
# A replayed window is recognized by this many rows of each batch.
DIGESTED_ROW_COUNT = 2


class StreamLoader(StepLoader):
    """Collates the curriculum's batches from the rows of the current window.

    Attributes:
        get_seed: Returns the seed of the collator's random draws in the current step.
    """

    get_seed: Callable[[], list[int]]
    _is_probed = False

    def set_window(self, batches: list[StreamBatch], order: EpochOrder) -> None:
        rows = [row for batch in batches for row in batch.rows]
        if not self._is_probed:
            self._probe_collator(lambda: rows[:PROBE_ROW_COUNT])
        self._is_probed = True
        self._row_by_index = dict(zip(order.indices.tolist(), rows, strict=True))
        self._collated = {order.get_batch(number).tobytes(): batch.collated for number, batch in enumerate(batches)}
        if self.collator.behavior.reorders:  # the workers may have started before that was known
            self._collated = {}

    def read_rows(self, indices: np.ndarray) -> list[Any]:
        return [self._row_by_index[index] for index in indices.tolist()]

    def start(self, get_steps: Callable[[], Iterable[Step]]) -> None:
        """Nothing is prefetched, because the reader's workers do that."""

    def _fetch_batches(self, batches: list[np.ndarray], later_steps: Sequence[Step]) -> list[tuple[Any, BatchInfo]]:
        collated = [self._collated.pop(indices.tobytes(), None) for indices in batches]
        if all(collated):
            return collated  # type: ignore[return-value]
        with seed_random_state([*self.get_seed(), self.group.index]):
            # A collator may change its rows, and a row may fill more than one batch.
            return [
                x or self.collator(list(map(copy, self.read_rows(y)))) for x, y in zip(collated, batches, strict=True)
            ]


class StreamDriver(CurriculumDriver):
    """Reads a window whenever the last one has been trained on. A resumed pass is replayed up to its window."""

    curriculum: StreamCurriculum

    def __init__(self, setup: RunSetup) -> None:
        super().__init__(setup)
        assert isinstance(setup.loader, StreamLoader)
        config, length, stored, self.loader = setup.config, setup.plain_length, setup.stored, setup.loader
        scores = setup.build_scores("gradient_norm", row_count=0)
        self.curriculum = curriculum = StreamCurriculum(
            scores, length.max_steps, config.importance_settings, setup.seed, config.trust_labels
        )
        curriculum.has_ids = config.id_column is not None
        self.identities = StreamIdentities(config.id_column, setup.initial_scores) if config.id_column else None
        shape = [setup.batch_size, self.loader.group.size, setup.args.gradient_accumulation_steps]
        if stored:
            _check_resumed_settings(stored, shape, config.id_column)
            curriculum.load_state_dict(stored)
            if self.identities:
                self.identities.load_identities(
                    RowIdentities(SourceRows.from_state_dict(stored["source"]).row_ids, **stored["content"])
                )
        curriculum.sampling.batch_shape, curriculum.sampling.epoch_step_count = shape, length.steps_per_epoch
        if setup.initial_scores is not None and not (self.identities and setup.initial_scores.identities):
            raise ValueError("initial_scores_path can match a stream's rows only by id. Set id_column in both runs.")
        if setup.initial_scores is not None and curriculum.initial_scores is None:
            curriculum.initial_scores = np.full(scores.row_count, np.nan, np.float32)
        self.length = replace(length, epoch_count=max(length.epoch_count, curriculum.epoch + 1))
        self._windows: Iterator[None] | None = None
        self._window_digests: dict[str, int] = stored and stored.get("window_digests") or {}
        self.loader.get_seed = lambda: [curriculum.state.seed, curriculum.state.step, 1]

    def start_epoch(self, score_rows: ScoringFunc) -> None:
        self._release_unused_rows()
        self.curriculum.start_epoch()

    def count_batches(self) -> int:
        return self.length.batches_per_epoch

    def prepare_step(self, batch_count: int) -> int:
        curriculum = self.curriculum
        if self._windows is None:
            if not curriculum.state.epoch_steps[-1]:
                # Trainer's loader draws one number in each epoch, as the seed of its workers.
                torch.empty((), dtype=torch.int64).random_()
            self._windows = self._iterate_windows()
            next(self._windows, None)
        if curriculum.needs_window:
            next(self._windows, None)
        if curriculum.needs_window or curriculum.state.step >= curriculum.state.max_steps:
            return 0
        assert curriculum.order is not None
        step = curriculum.order.slice_steps(curriculum.step_index, curriculum.step_index + 1)
        return step.batch_count // step.process_count

    def end_epoch(self) -> None:
        self._windows = None

    def get_scores(self) -> RunScores:
        self._release_unused_rows()
        return self.curriculum.get_scores_by_row()

    def get_identities(self) -> RowIdentities | None:
        return self.identities.get_identities() if self.identities else None

    def state_dict(self) -> StateDict:
        self._release_unused_rows()
        return super().state_dict() | {"window_digests": self._window_digests}

    def _iterate_windows(self) -> Iterator[None]:
        """Make each window of the pass the current one in turn, from the one that the curriculum is in."""
        curriculum = self.curriculum
        batch_size, process_count, accumulation_steps = curriculum.sampling.batch_shape
        step_batch_count = process_count * accumulation_steps
        window_steps = min(max(WINDOW_ROW_COUNT // (batch_size * step_batch_count), MIN_WINDOW_STEPS), MAX_WINDOW_STEPS)
        loader, resumed_order, resumed_start = self.loader, curriculum.order, curriculum.sampling.order_start
        reader = StreamReader(
            loader.plain_loader, loader.collator, loader.group, batch_size, window_steps * step_batch_count
        )
        if self.identities:
            self.identities.start_pass()
        for start in range(0, self.length.steps_per_epoch, window_steps):
            # With random numbers of its own, a stream gives the same rows when it is replayed. As under Trainer,
            # all processes have the same seed, so that their shards of one shuffle stay disjoint.
            with seed_random_state([curriculum.state.seed, curriculum.epoch, start]):
                batches = reader.read_window()
            if has_length(loader.plain_loader):  # Trainer ends the epoch there, whatever the stream yields
                del batches[(self.count_batches() - start * accumulation_steps) * process_count :]
            if not batches:
                break
            rows = [row for batch in batches for row in batch.rows]
            indices, initial_scores = (
                self.identities.find_indices(rows) if self.identities else (np.arange(len(rows)), None)
            )
            offsets = np.cumsum([0, *(len(batch.rows) for batch in batches)])
            order = EpochOrder(indices, offsets, process_count, accumulation_steps)
            if resumed_order is not None and start < resumed_start:
                continue
            digests = _compute_column_digests([row for batch in batches for row in batch.rows[:DIGESTED_ROW_COUNT]])
            if resumed_order is None:
                curriculum.start_window(order, initial_scores)
            elif _are_rows_unchanged(digests, self._window_digests) and np.array_equal(
                order.indices, resumed_order.indices
            ):
                resumed_order = None
            else:
                break
            self._window_digests = digests
            loader.set_window(batches, order)
            yield
        if resumed_order is not None:
            raise ValueError(
                f"train_dataset gave other rows at step {resumed_start} of its pass than before the checkpoint. A "
                "stream must repeat its order to be resumed: seed its shuffle, and keep dataloader_num_workers."
            )

    def _release_unused_rows(self) -> None:
        if self.identities:
            self.curriculum.resize(self.identities.index.row_count)


def _are_rows_unchanged(digests: dict[str, int], stored_digests: dict[str, int]) -> bool:
    """Inputs may be transformed at random, so some columns may differ, but neither all nor the labels alone."""
    changed_names = {name for name, digest in stored_digests.items() if digests.get(name) != digest}
    are_labels = all(name.startswith("label") for name in changed_names)
    return not changed_names or not (are_labels or changed_names == stored_digests.keys())


def _compute_column_digests(rows: list[Any]) -> dict[str, int]:
    """Return a digest of each column whose values differ between `rows`."""
    names = map(str, get_row_columns(rows[0]))
    checksums = {name: RowHasher([name])(rows) for name in names}
    return {name: xxh3_64_intdigest(values) for name, values in checksums.items() if np.ptp(values)}


def _check_resumed_settings(stored: Mapping[str, Any], shape: list[int], id_column: str | None) -> None:
    stored_shape = stored["importance"]["sampling"]["batch_shape"]
    if stored_shape != shape:
        raise ValueError(
            f"A stream resumes only with its batch size, process count and accumulation steps, {stored_shape}, but "
            f"they are now {shape}."
        )
    if bool(stored.get("content")) != bool(id_column):
        raise ValueError(f"id_column={id_column!r}, but the checkpoint's run had {'none' if id_column else 'one'}.")
