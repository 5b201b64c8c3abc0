"""Build each kind of curriculum from a `DIHCLConfig`, and fit its epochs into Trainer's loop."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from accelerate.utils import broadcast_object_list

from hf_dihcl.sampling.curriculum import Curriculum
from hf_dihcl.sampling.importance_curriculum import ImportanceCurriculum
from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.sampling.plan import PlainRun, PlanSettings, build_plan
from hf_dihcl.sampling.selection import get_selection_policy
from hf_dihcl.sampling.steps import Step
from hf_dihcl.sampling.subset_curriculum import DiversitySettings, SubsetCurriculum
from hf_dihcl.scores.hardness import HardnessSettings
from hf_dihcl.scores.run_scores import RunScores
from hf_dihcl.trainers.adapter import RunLength
from hf_dihcl.trainers.dihcl_config import DIHCLConfig
from hf_dihcl.trainers.initial_scores import InitialScores
from hf_dihcl.trainers.plain_order import read_plain_order
from hf_dihcl.trainers.recorder import Visits
from hf_dihcl.trainers.row_identities import RowIdentities
from hf_dihcl.trainers.source_dataset import SourceDataset
from hf_dihcl.trainers.step_loader import StepLoader
from hf_dihcl.trainers.subset_sampler import SubsetSampler
from hf_dihcl.utils.state import StateDict

logger = logging.getLogger("hf_dihcl")

# Runs the batches of an order without gradient, and returns their measurements.
type ScoringFunc = Callable[[EpochOrder], Visits]


@dataclass
class RunSetup:
    """What a driver is built from. `stored` is the state that is resumed, if any."""

    config: DIHCLConfig
    args: Any
    loader: StepLoader
    plain_length: RunLength
    batch_size: int
    seed: int
    stored: StateDict | None
    source: SourceDataset
    initial_scores: InitialScores | None

    @property
    def row_count(self) -> int:
        return len(self.loader.plain_loader.dataset)

    def read_order(self, batch_count: int) -> EpochOrder:
        """Run the plain sampler for up to `batch_count` batches a process. Every process must call this."""
        loader = self.loader
        return read_plain_order(loader.plain_loader, loader.group, batch_count, self.args.gradient_accumulation_steps)

    def build_scores(self, default_measure: str, row_count: int) -> RunScores:
        """Return empty scores. With `hardness` unset, a resumed run keeps the measure of its checkpoint."""
        config, stored = self.config, self.stored and HardnessSettings(**self.stored["scores"]["settings"])
        measure = config.hardness or (stored.measure if stored else default_measure)
        if stored and (stored.measure, stored.divide_by_learning_rate) != (measure, config.divide_by_learning_rate):
            raise ValueError(
                f"The checkpoint's scores were computed with hardness={stored.measure!r} and "
                f"divide_by_learning_rate={stored.divide_by_learning_rate}. Resume with those settings."
            )
        settings = HardnessSettings(
            measure, config.new_observation_weight, config.initial_hardness, config.divide_by_learning_rate
        )
        return RunScores(row_count, settings)


class CurriculumDriver(ABC):
    """Owns a curriculum, and tells Trainer's loop how long its epochs are.

    Attributes:
        length: The length of the run that Trainer is to count with.
        note: How the amount of work was chosen, if it was planned.
    """

    curriculum: Curriculum
    length: RunLength
    note: str = ""

    def __init__(self, setup: RunSetup) -> None:
        self.setup = setup

    @abstractmethod
    def start_epoch(self, score_rows: ScoringFunc) -> None:
        """Move the curriculum to its next epoch."""

    @abstractmethod
    def count_batches(self) -> int:
        """Return the number of batches that Trainer is to count in the current epoch, on one process."""

    def prepare_step(self, batch_count: int) -> int:
        """Return this process's batches in the next plain step, for which Trainer expects `batch_count`, or 0."""
        return batch_count * (self.curriculum.step_index < self.curriculum.stop_index)  # the dataset may have shrunk

    def end_epoch(self) -> None:  # noqa: B027
        """Release what was held for the epoch."""

    def get_scores(self) -> RunScores:
        """Return the scores that the hardness table shows."""
        return self.curriculum.scores

    def get_identities(self) -> RowIdentities | None:
        """Return those of the table's rows, if there is an `id_column`."""
        return self.setup.source.get_identities()

    def state_dict(self) -> StateDict:
        return self.curriculum.state_dict()

    def read_order(self) -> EpochOrder:
        """Return the batches of the current epoch. Every process must call this."""
        return self.setup.read_order(self.count_batches())

    def iterate_steps(self) -> Iterable[Step]:
        """Yield the remaining steps of the epoch, each drawn only when it is requested."""
        curriculum = self.curriculum
        if curriculum.order is None:
            curriculum.set_order(self.read_order())
        yield from map(curriculum.get_step, range(curriculum.step_index, curriculum.stop_index))


class ImportanceDriver(CurriculumDriver):
    """Follows the plain run step for step."""

    curriculum: ImportanceCurriculum

    def __init__(self, setup: RunSetup) -> None:
        super().__init__(setup)
        config, length, args = setup.config, setup.plain_length, setup.args
        scores = setup.build_scores("gradient_norm", setup.row_count)
        self.curriculum = curriculum = ImportanceCurriculum(
            scores, length.max_steps, config.importance_settings, setup.seed, config.trust_labels
        )
        if setup.stored:
            curriculum.load_state_dict(setup.stored)
            if "importance" not in setup.stored and args.process_index == 0:
                logger.warning(
                    "The checkpoint's run trained on one subset an epoch. Its scores are kept. From the next epoch, "
                    "rows are sampled with unbiased weights, and steps are counted as Trainer counts them."
                )
        elif setup.initial_scores is not None:
            curriculum.initial_scores = setup.source.match_scores(setup.initial_scores)
        curriculum.set_batch_shape(
            setup.batch_size, setup.loader.group.size, args.gradient_accumulation_steps, length.steps_per_epoch
        )
        if args.max_steps > 0:
            epoch_count = -(-(length.max_steps - curriculum.sampling.step_offset) // length.steps_per_epoch)
            self.length = replace(length, epoch_count=max(epoch_count, curriculum.epoch + 1))
        else:
            self.length = replace(length, max_steps=length.max_steps + curriculum.sampling.step_offset)
        curriculum.state.max_steps = self.length.max_steps

    def start_epoch(self, score_rows: ScoringFunc) -> None:
        self.curriculum.start_epoch()
        if (row_count := self.setup.row_count) != self.curriculum.scores.row_count:
            self.curriculum.keep_rows(np.arange(min(row_count, self.curriculum.scores.row_count)), row_count)

    def count_batches(self) -> int:
        order, start = self.curriculum.order, self.curriculum.sampling.order_start
        if order is None or not start:
            return self.length.batches_per_epoch
        return start * order.accumulation_steps + order.batch_count // order.process_count


class SubsetDriver(CurriculumDriver):
    """Takes only the planned steps, so that the learning rate schedule spans those, as in the paper."""

    curriculum: SubsetCurriculum
    sampler: SubsetSampler

    def __init__(self, setup: RunSetup, sampler: SubsetSampler | None) -> None:
        super().__init__(setup)
        config, args, loader = setup.config, setup.args, setup.loader.plain_loader
        batch_sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        is_sampler_used = getattr(batch_sampler, "sampler", None) is sampler
        if sampler is None or not is_sampler_used or not hasattr(loader, "total_batch_size"):
            raise ValueError(
                f"The trainer builds its own training loader or sampler, which selection={config.selection_name!r} "
                "with epoch subsets cannot follow. Have get_train_dataloader and _get_train_sampler call super(), or "
                "use the default settings."
            )
        self.sampler, policy = sampler, get_selection_policy(config.selection)
        run = PlainRun(
            row_count=setup.row_count,
            global_batch_size=loader.total_batch_size,
            accumulation_steps=args.gradient_accumulation_steps,
            drop_last=args.dataloader_drop_last,
            epochs=args.num_train_epochs,
            max_steps=args.max_steps,
        )
        pool_share = config.diversity_share if config.diversity and not policy.uses_full_pool else 1.0
        settings = PlanSettings(
            config.budget,
            config.warm_epochs,
            config.min_share,
            config.shrink,
            config.episodes,
            policy.growth,
            pool_share,
        )
        diversity = None
        if config.diversity or policy.uses_full_pool:
            diversity = DiversitySettings(
                config.diversity_share, config.diversity_weight, config.diversity_decay, config.diversity_optimizer
            )
        scores, plan = setup.build_scores("learnable", setup.row_count), build_plan(run, settings)
        self.curriculum = SubsetCurriculum(scores, plan, policy, diversity, setup.seed, config.trust_labels)
        if setup.stored:
            self.curriculum.load_state_dict(setup.stored)
        plan, self.note = self.curriculum.plan, self.curriculum.plan.note
        self.length = replace(
            setup.plain_length, epoch_count=len(plan.epochs), sample_count=plan.visits, max_steps=plan.steps
        )
        if args.process_index == 0:
            is_unused = all(epoch.row_count == run.row_count for epoch in plan.epochs)
            unused = f" Every epoch has every row, so selection={config.selection_name!r} is never used."
            # At the level that is shown by default, because the run is not the one that the arguments alone describe.
            logger.warning(f"DIHCL plan: {plan.describe()}{unused * is_unused}")

    def start_epoch(self, score_rows: ScoringFunc) -> None:
        curriculum, losses = self.curriculum, None
        if self.setup.row_count != curriculum.scores.row_count:
            raise ValueError(
                f"train_dataset changed from {curriculum.scores.row_count} to {self.setup.row_count} rows, but the "
                "sizes of epoch subsets are planned in advance. Keep the same size, or use the default settings."
            )
        curriculum.start_epoch()
        if curriculum.needs_current_losses:
            visits = score_rows(self._read_order_of(np.arange(curriculum.scores.row_count)))
            losses = curriculum.record_scoring_pass(visits.indices, visits.table)
        # Sent from the first process, in case a GPU or the user's own rule is not deterministic.
        curriculum.set_subset(broadcast_object_list([curriculum.select_subset(losses, self.setup.args.device)])[0])

    def count_batches(self) -> int:
        return self.curriculum.plan.run.count_batches(len(self.curriculum.subset.indices))

    def read_order(self) -> EpochOrder:
        return self._read_order_of(self.curriculum.subset.indices, self.curriculum.subset.places)

    def _read_order_of(self, indices: np.ndarray, sort_keys: np.ndarray | None = None) -> EpochOrder:
        seed, run = self.curriculum.state.seed + self.curriculum.epoch, self.curriculum.plan.run
        with self.sampler.restrict_to(self.sampler.order_indices(indices, seed, sort_keys)):
            return self.setup.read_order(run.count_batches(len(indices)))
