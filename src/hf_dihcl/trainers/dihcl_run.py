"""The components of one call of `DIHCLTrainer.train`, and the flow of each step's rows through them."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_dihcl.checkpoint.row_checksums import RowChanges, RowChecksums
from hf_dihcl.checkpoint.table import SourceRows
from hf_dihcl.losses.forward_pass import TraceScope
from hf_dihcl.sampling.importance_curriculum import ImportanceCurriculum
from hf_dihcl.sampling.steps import Step
from hf_dihcl.sampling.subset_curriculum import SubsetCurriculum
from hf_dihcl.scores.measurements import unpack_measurements
from hf_dihcl.scores.measures import HARDNESS_MEASURES
from hf_dihcl.trainers.batch_scoring import can_score_batch, sample_scored_batch
from hf_dihcl.trainers.curriculum_drivers import CurriculumDriver, ScoringFunc
from hf_dihcl.trainers.loss_runner import LossCall, LossRunner
from hf_dihcl.trainers.recorder import Recorder
from hf_dihcl.trainers.row_identities import RowIdentities
from hf_dihcl.trainers.step_loader import LoadedBatch
from hf_dihcl.trainers.summary import RunSummary
from hf_dihcl.trainers.token_scorer import TokenScorer
from hf_dihcl.utils.attributes import override_attributes
from hf_dihcl.utils.state import StateDict

# Beside fast steps, tokens are scored only once a perfect score would keep less than this share of the work.
MAX_KEPT_SHARE = 0.7
# Scoring a step's tokens costs a third of a window's fixed cost, so it is negligible where this many steps hide that.
MAX_SLOW_WINDOW_STEPS = 3
PREFETCHES_PER_WINDOW = 8


@dataclass
class DIHCLRun:
    """One loop of data: curriculum, loader, loss runner, recorder, and back to the curriculum.

    Attributes:
        step: The step that is running.
        batches: Its batches that have not started, with None for each one that the plain step has in addition.
        batch: The batch in `training_step`, if any.
        step_loss: The logged loss of the last step that had rows.
    """

    driver: CurriculumDriver
    loss_runner: LossRunner
    recorder: Recorder
    token_scorer: TokenScorer
    row_checksums: RowChecksums | None
    step: Step = field(default_factory=lambda: Step([]))
    batches: deque[LoadedBatch | None] = field(default_factory=deque)
    batch: LoadedBatch | None = None
    step_loss: Tensor | float = 0.0
    is_in_epoch: bool = False
    is_in_training_step: bool = False
    is_loading: bool = False
    is_in_get_batch_samples: bool = False
    is_batch_recorded: bool = False
    are_constraints_known: bool = False
    selection_seconds: float = 0.0
    epoch_metrics: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.curriculum, self.loader, self.config = (
            self.driver.curriculum,
            self.driver.setup.loader,
            self.driver.setup.config,
        )
        self.initial_visits = self.curriculum.state.visits
        if isinstance(self.curriculum, ImportanceCurriculum):
            self.curriculum.score_tokens = self._score_tokens
        self._update_merging()

    @contextmanager
    def enter_epoch(self, epoch: int) -> Iterator[None]:
        """Supply the batches of `epoch` for the duration of the context."""
        hook = self.loss_runner.feature_hook
        self.loader.set_epoch(epoch)
        try:
            with (
                override_attributes(self, is_in_epoch=True, is_loading=False),
                hook.capture_features() if hook else nullcontext(),
            ):
                yield
        finally:
            self.batches.clear()
            self.loader.stop()
            if self.loss_runner.embedding_gradient:
                self.loss_runner.embedding_gradient.release_buffer()
            self.driver.end_epoch()

    def start_epoch(self, score_rows: ScoringFunc) -> None:
        """Move to the next epoch, with any changes that the user's code has made to the dataset."""
        row_count = self.curriculum.scores.row_count
        with self.measure_selection_time():
            self.driver.start_epoch(score_rows)
        if self.curriculum.scores.row_count != row_count:
            self.driver.setup.source.discard_identities()
        if self.row_checksums is not None:
            self.row_checksums.resize(self.curriculum.scores.row_count)
            self._reset_changed_rows(self.row_checksums.update_replaced_rows())

    def load_next_step(self, batch_count: int) -> list[LoadedBatch]:
        """Load this process's batches of the next step, which has `batch_count` batches in the plain run."""
        if not self.is_loading:
            self.loader.start(self.driver.iterate_steps)
            self.is_loading = True
        self.batches.clear()
        if not (batch_count := self.driver.prepare_step(batch_count)):
            return []
        self.step = self.curriculum.get_step(self.curriculum.step_index)
        batches = self.loader.load_step(self.step, self._list_prefetched_steps())
        # Trainer synchronizes gradients in the last batch of a step, so that one must have rows.
        self.batches.extend([None] * (batch_count - len(batches)) + batches)
        if batches:
            self.step_loss = 0.0
        for batch in batches:
            self.recorder.add_checksums(batch.rows.indices, batch.info.checksums)
            self.loss_runner.rows_interact |= batch.info.mixes_rows or self.loader.collator.behavior.mixes_rows
        return batches

    def run_training_step(self, batch: LoadedBatch, training_step: Callable[[], Tensor]) -> Tensor:
        """Run `training_step` on `batch`, and return the loss to log."""
        self.is_batch_recorded = False
        with override_attributes(self, batch=batch, is_in_training_step=True):
            loss = training_step()
        if not self.is_batch_recorded:
            raise ValueError("training_step did not pass its batch to self.compute_loss, so no row's loss is known.")
        if self.step.update_scale != 1:
            loss = loss / self.step.update_scale
        self.step_loss = self.step_loss + loss.detach() if isinstance(self.step_loss, Tensor) else loss.detach()
        return loss

    def compute_loss(self, call: LossCall, batch: LoadedBatch) -> Any:
        """Return the weighted result of `call`. If a batch has several calls, the first one scores its rows."""
        if self.step.variance_limit and not self.is_batch_recorded and can_score_batch(call, batch):
            assert isinstance(self.curriculum, ImportanceCurriculum)
            number = len(self.batches) * self.loader.group.size + self.loader.group.index
            call, batch, skipped_pass = sample_scored_batch(self.loss_runner, self.curriculum, call, batch, number)
            self.recorder.open_passes.append(skipped_pass)
        elif self.step.variance_limit and not self.is_batch_recorded and self.loader.group.size > 1:
            self.loss_runner.score_batch(call, batch)  # another process may run this pass, with its collectives
        result, passes = self.loss_runner.run(call, batch)
        if not self.is_batch_recorded:
            self.recorder.open_passes += passes
        self.is_batch_recorded = True
        return result

    @contextmanager
    def enter_scoring_pass(self, batch: LoadedBatch) -> Iterator[None]:
        """Measure `batch`, outside a training step, when `compute_loss` is called within the context."""
        reader, self.is_batch_recorded = self.loss_runner.reader, False
        # A traced loss is split into rows by its derivatives.
        needs_gradient = reader is None or reader.scope is not TraceScope.NONE
        with override_attributes(self, batch=batch), torch.set_grad_enabled(needs_gradient):
            yield
        self.recorder.commit(0)

    def get_plain_step(self) -> int:
        """Return the number of plain steps that the completed steps replace."""
        state = self.curriculum.state
        if not isinstance(self.curriculum, SubsetCurriculum):
            return state.step
        return round(state.plain_visits / self.curriculum.plan.plain_visits * self.driver.setup.plain_length.max_steps)

    def complete_step(self, learning_rate: float) -> None:
        """Accept the step's measurements, and update the scores if that is due. Every process must call this."""
        self.recorder.commit(self.curriculum.state.step)
        self.curriculum.complete_step(learning_rate)
        if self.curriculum.is_update_due or not self.are_constraints_known:
            self._agree_on_constraints()
        if self.curriculum.is_update_due:
            self.exchange_visits()
            with self.measure_selection_time():
                self.curriculum.update_scores()

    def end_epoch(self, is_run_ending: bool) -> None:
        """Collect the epoch's measurements. Every process must call this."""
        self.recorder.open_passes = []
        self.exchange_visits()
        self.curriculum.state.is_epoch_complete |= not is_run_ending

    def state_dict(self) -> StateDict:
        identities = self.driver.get_identities()
        return self.driver.state_dict() | {
            "source": self.get_source_rows(identities).state_dict(),
            "content": identities and {"columns": identities.columns, "checksums": identities.checksums},
            "token_scorer": self.token_scorer.state_dict(),
            "padding": self.loss_runner.trimmer.state_dict(),
            "row_checksums": self.row_checksums and self.row_checksums.state_dict(),
            "selection_name": self.config.selection_name,
            "note": self.driver.note,
            "step_loss": float(self.step_loss),
        }

    def get_source_rows(self, identities: RowIdentities | None) -> SourceRows:
        """Return the origin of the scored rows, with the ids of `identities`."""
        source = self.driver.setup.source
        visited_indices = self.curriculum.scores.list_visited_indices() if self.is_partial else None
        return replace(source.describe_rows(visited_indices), row_ids=identities and identities.ids)

    @property
    def is_partial(self) -> bool:
        """Whether the stored state identifies only the visited rows, as reading the others would outlast the run."""
        return self.driver.setup.source.can_leave_rows_unread(self.curriculum.state.plain_visits)

    def exchange_visits(self) -> None:
        """Pass the committed measurements of all processes to the curriculum. Every process must call this."""
        if (visits := self.recorder.exchange()) is None:
            return
        if self.row_checksums is not None:
            self._reset_changed_rows(self.row_checksums.update(visits.checksum_indices, visits.checksums))
        measure, measurements = self.curriculum.scores.tracker.settings.measure, unpack_measurements(visits.table)
        if HARDNESS_MEASURES[measure].needs_accuracy and np.isnan(measurements.accuracy).all():
            raise ValueError(
                f"hardness={measure!r} needs predictions that are right or wrong. Use 'loss' or 'loss_change'."
            )
        self.curriculum.record_visits(visits.indices, visits.table, visits.inverse_probabilities)
        if isinstance(self.curriculum, ImportanceCurriculum) and (is_scored := visits.scores != -1).any():
            self.curriculum.record_scoring(visits.indices[is_scored], visits.table[is_scored], visits.scores[is_scored])

    def build_summary(self) -> RunSummary:
        runner = self.loss_runner
        return RunSummary(
            config=self.config,
            progress=self.curriculum.state,
            scores=self.driver.get_scores(),
            padding=runner.trimmer.state,
            kept_padding_reason=runner.explain_kept_padding(),
            rows_interact=runner.rows_interact,
            note=self.driver.note,
        )

    @contextmanager
    def measure_selection_time(self) -> Iterator[None]:
        """Add the duration of the context to `selection_seconds`, which is logged and decides nothing."""
        start = time.perf_counter()
        yield
        self.selection_seconds += time.perf_counter() - start

    def _list_prefetched_steps(self) -> list[Step]:
        """Return the later steps to load in one go. Beside a fast step, loading mostly waits for the CPU's caches."""
        curriculum = self.curriculum
        if not (isinstance(curriculum, ImportanceCurriculum) and self.loader.can_prefetch):
            return []
        return curriculum.list_later_steps(curriculum.constraints.efficient_window_steps // PREFETCHES_PER_WINDOW)

    def _reset_changed_rows(self, changes: RowChanges) -> None:
        """Discard the scores of rows that the user's code has replaced or moved during the run."""
        row_count = self.curriculum.scores.row_count
        if changes.have_moved or len(changes.indices):
            self.driver.setup.source.discard_identities()
        if changes.have_moved and self.row_checksums is not None:
            self.row_checksums = RowChecksums(
                self.loader.plain_loader.dataset, visit_count=self.row_checksums.visit_count
            )
            self.curriculum.keep_rows(np.zeros(0, np.int64), row_count)
        elif len(changes.indices):
            self.curriculum.keep_rows(np.setdiff1d(np.arange(row_count), changes.indices), row_count)

    def _score_tokens(self, indices: np.ndarray) -> np.ndarray | None:
        """Run the linear model, unless its time would show beside a step's without being won back."""
        curriculum = self.curriculum
        assert isinstance(curriculum, ImportanceCurriculum)
        is_model_slow = curriculum.constraints.efficient_batch_size < self.driver.setup.batch_size
        is_model_slow &= curriculum.constraints.efficient_window_steps <= MAX_SLOW_WINDOW_STEPS
        has_learnt_rows = curriculum.sampling.kept_share < MAX_KEPT_SHARE or self.token_scorer.has_started
        may_pay = self.loader.has_cheap_rows and (has_learnt_rows or self.config.budget is not None)
        if not (curriculum.row_costs.has_token_counts and (is_model_slow or may_pay)):
            return None
        with self.measure_selection_time():
            return self.token_scorer(indices)

    def _agree_on_constraints(self) -> None:
        """Tell the curriculum what any process has found out about the loss and the model."""
        runner = self.loss_runner
        runner.check_separability()
        findings = (
            runner.reader and runner.reader.normalization,
            runner.rows_interact,
            runner.get_scoring_cost(self.driver.setup.batch_size),
        )
        normalizations, interactions, scoring_costs = zip(*self.loader.group.gather(findings), strict=True)
        normalization = next(filter(None, normalizations), None)
        if isinstance(self.curriculum, ImportanceCurriculum):
            constraints = self.curriculum.constraints
            runner.rows_interact = constraints.rows_interact = constraints.rows_interact or any(interactions)
            if normalization and not self.are_constraints_known:
                constraints.normalization, constraints.scoring_cost = normalization, max(scoring_costs)
                self._update_merging()
        self.are_constraints_known |= normalization is not None

    def _update_merging(self) -> None:
        """Choose between merged steps and smaller batches."""
        if not isinstance(self.curriculum, ImportanceCurriculum):
            return
        constraints, profile, setup = self.curriculum.constraints, self.loss_runner.profile, self.driver.setup
        padding = self.loss_runner.trimmer.state
        flops_per_row = padding.flops_per_row
        # Full batches also keep a compiled model's shapes and the accuracy of batch statistics, and they amortize the
        # transfer of sharded weights and of DataParallel's replicas.
        transfers_weights = profile.is_sharded or setup.args.n_gpu > 1
        if self.config.merge_steps or profile.is_compiled or profile.has_batch_norm or transfers_weights:
            constraints.efficient_batch_size = math.inf
        elif flops_per_row is not None:
            constraints.efficient_batch_size = profile.cost_model.get_efficient_batch_size(flops_per_row)
            if not self.loss_runner.padding_obstacle and padding.flops_per_position:
                constraints.padded_width = flops_per_row / padding.flops_per_position
        if flops_per_row is not None:
            flops_per_step = flops_per_row * setup.batch_size * setup.args.gradient_accumulation_steps
            constraints.efficient_window_steps = profile.cost_model.get_efficient_window_steps(flops_per_step)
        constraints.can_merge = self.config.merge_steps is not False and not _updates_in_backward_pass(setup.args)
        constraints.rows_interact = self.loss_runner.rows_interact = (
            constraints.rows_interact or self.loss_runner.rows_interact
        )


def _updates_in_backward_pass(args: Any) -> bool:
    """Return whether each layer is updated by a hook of its own, out of reach of `scale_update`."""
    return any(name in str(args.optim).lower() for name in ("layerwise", "lomo"))
