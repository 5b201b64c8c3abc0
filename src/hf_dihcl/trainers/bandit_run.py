"""One call of `train` under the paper's bandit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_dihcl.checkpoint.fingerprint import is_stream
from hf_dihcl.syllabus.progress import ProgressMeter
from hf_dihcl.syllabus.scheduler import TaskScheduler
from hf_dihcl.trainers.syllabus_run import SyllabusRun
from hf_dihcl.trainers.task_loader import MultiTaskDataLoader, TaskBatches
from hf_dihcl.trainers.task_prober import enter_measurement
from hf_dihcl.utils.state import StateDict


class BanditRun(SyllabusRun):
    """Samples one task for each step, and rewards it with the step's progress, as Graves et al. do."""

    loader: MultiTaskDataLoader

    def __init__(self, trainer: Any, scheduler: TaskScheduler, epoch_row_count: int) -> None:
        super().__init__(trainer, scheduler)
        tasks = list(map(self._build_task_batches, self.datasets, self.collators, self.seeds, strict=True))
        # Scored rows are read by loaders of their own, so that training misses none.
        scored_tasks = [replace(task, seed=task.seed + 2**31) for task in tasks]
        if trainer.target_dataset is not None:
            dataset, collator = trainer._drop_unused_columns(trainer.target_dataset)
            scored_tasks.append(self._build_task_batches(dataset, collator, 0))
        for index, hasher in self.track_row_changes().items():
            tasks[index].hasher = hasher
        self.loader, self.scored_loader = (MultiTaskDataLoader(each, self.args) for each in (tasks, scored_tasks))
        config = trainer.syllabus_config
        self.meter = scheduler.signal and ProgressMeter(
            scheduler.signal,
            trainer.model,
            self._compute_scored_loss,
            l2_strength=config.l2_strength,
            posterior_scale=config.posterior_scale,
            kl_sample_count=config.kl_samples or epoch_row_count,
        )

    def load_step(self, batch_count: int) -> list[Any]:
        task_index, scored_task_index = self.scheduler.sample_task()
        batches = self._scored_batches = self.loader.get_batches(task_index, batch_count)
        if scored_task_index is not None:
            self._scored_batches = self.scored_loader.get_batches(scored_task_index, batch_count)
        self._cost, self._remaining_batch_count = self._compute_cost(batches), batch_count
        if self.meter:
            self.meter.prepare_forward(int(self.scheduler.rng.integers(2**63)))
            if self.trainer.is_deepspeed_enabled:  # it updates the weights within the last backward pass
                self.meter.process_gradients(self.scheduler.is_scored_step, 1.0)
        return batches

    def complete_batch(self) -> None:
        self._remaining_batch_count -= 1
        if self.meter and not self._remaining_batch_count and not self.trainer.is_deepspeed_enabled:
            self.meter.process_gradients(self.scheduler.is_scored_step, self._get_loss_scale())

    def complete_step(self) -> None:
        progress, cost = None, self._cost
        if self.meter and self._get_loss_scale() >= self.meter.weights.loss_scale:
            progress = self.meter.finish_step(float(self.trainer.optimizer.param_groups[0]["lr"]))
        if self.args.world_size > 1:
            local = torch.tensor([torch.nan if progress is None else progress, cost], device=self.args.device).float()
            gathered = self.trainer.accelerator.gather(local[None])
            progress, cost = gathered[:, 0].nanmean(), gathered[:, 1].max().item()
        self.scheduler.finish_step(cost, None if progress is None else float(progress))

    def get_epochs(self) -> np.ndarray:
        return self.loader.state.positions / [np.nan if is_stream(each) else len(each) for each in self.datasets]

    def close(self) -> None:
        super().close()
        self.scored_loader.close()
        if self.meter and self.meter.posterior:
            self.meter.posterior.restore_means()

    def state_dict(self) -> StateDict:
        return super().state_dict() | {
            "loader": self.loader.state_dict(),
            "scored_loader": self.scored_loader.state_dict(),
            "posterior": self.meter.posterior.state_dict() if self.meter and self.meter.posterior else None,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.loader.load_state_dict(state_dict["loader"])
        self.scored_loader.load_state_dict(state_dict["scored_loader"])
        if self.meter and self.meter.posterior:
            self.meter.posterior.load_state_dict(state_dict["posterior"])

    def _build_task_batches(self, dataset: Any, collator: Any, seed: int) -> TaskBatches:
        size, index = self.batch_size, self.group.index
        ordering = None if is_stream(dataset) else self._build_ordering(dataset)
        process_slice = slice(index * size, (index + 1) * size)
        return TaskBatches(dataset, ordering, collator, size * self.group.size, process_slice, seed)

    def _get_loss_scale(self) -> float:
        """Return the loss scale of fp16 training. It falls with each skipped step, even a fused optimizer's."""
        scaler = self.trainer.accelerator.scaler
        return scaler.get_scale() if scaler else 1.0

    @torch.no_grad()
    def _compute_scored_loss(self) -> Tensor:
        with enter_measurement(self.trainer) as model:
            return torch.stack([self.trainer._compute_batch_loss(model, x) for x in self._scored_batches]).mean()
