"""`SyllabusTrainer`: the hooks that connect a `SyllabusRun` to Trainer's own loop."""

import os
from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from datasets import Dataset, IterableDataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import EvalPrediction, PreTrainedModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import TrainOutput

from hf_dihcl.checkpoint.fingerprint import is_stream
from hf_dihcl.checkpoint.mixture import save_mixture
from hf_dihcl.syllabus.scheduler import TaskScheduler
from hf_dihcl.syllabus.signals import MIXTURE_SIGNALS
from hf_dihcl.trainers.adapter import EpochArguments, RunLength
from hf_dihcl.trainers.bandit_run import BanditRun
from hf_dihcl.trainers.base import CurriculumTrainerMixin, select_given_arguments
from hf_dihcl.trainers.data_parallel import DataParallelGroup
from hf_dihcl.trainers.dihcl_trainer import DIHCLMixin
from hf_dihcl.trainers.mixture_run import MixtureRun
from hf_dihcl.trainers.syllabus_checks import check_setup, check_tasks
from hf_dihcl.trainers.syllabus_config import SyllabusConfig
from hf_dihcl.trainers.syllabus_run import SyllabusRun
from hf_dihcl.trainers.syllabus_settings import build_scheduler_settings
from hf_dihcl.trainers.syllabus_summary import format_card_section, get_task_metrics
from hf_dihcl.trainers.task_datasets import split_by_column
from hf_dihcl.utils.attributes import override_attributes
from hf_dihcl.utils.state import StateDict
lazy from hf_dihcl.trainers.combined_mixin import insert_combined_mixin


def get_padded_length(batch: Mapping[str, Any]) -> float:
    """Return the padded length of a batch of sequences, and 1 for any other batch."""
    names = ("input_ids", "inputs_embeds", "input_values", "attention_mask")
    return next((batch[name].shape[1] for name in names if getattr(batch.get(name), "ndim", 0) > 1), 1)


def _is_task_source(argument: Any) -> bool:
    return isinstance(argument, Mapping | Dataset | IterableDataset)


class SyllabusMixin(CurriculumTrainerMixin):
    """Adds a syllabus over named tasks to a subclass of `Trainer`, as in `class T(SyllabusMixin, SFTTrainer)`.

    With `DIHCLMixin` as a further base, the syllabus chooses the tasks, and hardness the rows within them.

    Args:
        *args: The arguments of the other base class. `train_dataset` is a dict of tasks, or has a `task_column`.
        syllabus_config: The syllabus's settings. None: the defaults.
        target_dataset: Rows that show what matters, and are never trained on.
        cost_func: Returns a batch's cost, above 0, by which its progress is divided.
        **kwargs: The keyword arguments of the other base class.

    Raises:
        TypeError: `syllabus_config` is not a `SyllabusConfig`.
        ValueError: The tasks or arguments are unsupported.
        RuntimeError: The installed transformers is incompatible.
    """

    _trainer_name = "SyllabusTrainer"
    train_dataset: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if issubclass(cls, DIHCLMixin) and issubclass(cls, Trainer):
            insert_combined_mixin(cls)
        super().__init_subclass__(**kwargs)

    def __init__(
        self,
        *args: Any,
        syllabus_config: SyllabusConfig | None = None,
        target_dataset: Any = None,
        cost_func: Callable[[Mapping[str, Any]], float] = get_padded_length,
        **kwargs: Any,
    ) -> None:
        if not isinstance(syllabus_config, SyllabusConfig | None):
            raise TypeError(f"syllabus_config must be a SyllabusConfig, not a {type(syllabus_config).__name__}.")
        self.syllabus_config = config = syllabus_config or SyllabusConfig()
        self.target_dataset, self.cost_func = target_dataset, cost_func
        self._syllabus_run: SyllabusRun | None = None
        self._source_indices: np.ndarray | None = None
        position = next((index for index, arg in enumerate(args) if _is_task_source(arg)), None)
        tasks: Any = kwargs.get("train_dataset") if position is None or "train_dataset" in kwargs else args[position]
        if config.task_column is not None and tasks is not None:
            tasks, self._source_indices = split_by_column(tasks, config.task_column, config.get_prior_weights())
        if tasks is not None:
            check_tasks(tasks)
        # TRL's constructors take one dataset. They get the first task, and `_prepare_dataset` prepares all.
        self._has_unprepared_tasks = self._prepares_tasks = tasks is not None and hasattr(super(), "_prepare_dataset")
        self._is_constructed, self._tasks = False, tasks
        dataset = next(iter(tasks.values())) if self._prepares_tasks else self._join_tasks()
        if "train_dataset" in kwargs:
            kwargs["train_dataset"] = dataset
        elif position is not None:
            args = (*args[:position], dataset, *args[position + 1 :])
        super().__init__(*args, **kwargs)
        if self._prepares_tasks:
            self._adopt_prepared_tasks()
        self._is_constructed, self._has_unprepared_tasks = True, False
        self._check_setup()

    @property
    def task_scheduler(self) -> TaskScheduler:
        """The scheduler of the current or last run, or an untrained one."""
        return self._syllabus_run.scheduler if self._syllabus_run else self._build_task_scheduler(1, None)

    def syllabus(self) -> dict[str, float]:
        """Return the current probability of each task, by name."""
        return self.task_scheduler.get_task_probabilities()

    # The tasks

    def _get_tasks(self) -> Any:
        return self.train_dataset

    def _join_tasks(self) -> Any:
        """Return what the next base class is to have as `train_dataset`."""
        return self._tasks

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        """Override TRL's method, whose first call is for the training data."""
        prepare_dataset, config = super()._prepare_dataset, args[1]

        def prepare_rows(rows: Any) -> Any:
            # SFTTrainer infers this from the columns of its one training dataset.
            is_inferred = getattr(config, "completion_only_loss", False) is None
            has_completions = {"prompt", "completion"} <= next(iter(rows), {}).keys()
            with override_attributes(self, **{"completion_only_loss": has_completions} if is_inferred else {}):
                return prepare_dataset(rows, *args)

        if not self._has_unprepared_tasks:
            return prepare_rows(dataset)
        if getattr(config, "precompute_ref_log_probs", False):
            raise ValueError("precompute_ref_log_probs=True would cover only the first task. Set it to False.")
        self._has_unprepared_tasks, self._tasks = False, self._prepare_tasks(prepare_rows)
        self.target_dataset = None if self.target_dataset is None else prepare_rows(self.target_dataset)
        return next(iter(self._tasks.values()))

    def _prepare_tasks(self, prepare_rows: Callable[[Any], Any]) -> dict[str, Any]:
        return {name: prepare_rows(rows) for name, rows in self._tasks.items()}

    def _adopt_prepared_tasks(self) -> None:
        self.train_dataset = self._tasks

    # Setting up a run

    def _check_setup(self) -> None:
        if self._is_constructed:
            check_setup(self)

    def train(
        self,
        resume_from_checkpoint: str | os.PathLike | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        **kwargs: Any,
    ) -> TrainOutput:
        try:
            return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval, **kwargs)
        finally:
            if self._syllabus_run is not None:
                self._syllabus_run.close()

    def _get_process_batch_size(self) -> int:
        process_count = DataParallelGroup.from_trainer(self).size
        return max(self._loader_batch_size // (process_count if self.accelerator.split_batches else 1), 1)

    def _count_rows_per_step(self) -> int:
        batch_count = DataParallelGroup.from_trainer(self).size * self.args.gradient_accumulation_steps
        return self._get_process_batch_size() * batch_count

    def _count_epoch_rows(self) -> int:
        datasets = self._get_tasks().values()
        has_stream = any(map(is_stream, datasets))
        return self.args.max_steps * self._count_rows_per_step() if has_stream else sum(map(len, datasets))

    def _build_task_scheduler(self, step_count: int, stored: StateDict | None) -> TaskScheduler:
        settings = build_scheduler_settings(self, step_count * self._count_rows_per_step(), stored)
        return TaskScheduler(settings, step_count, self._data_seed)

    def get_train_dataloader(self) -> Any:
        """Return a placeholder with the length of an epoch, which has as many rows as the tasks have in total."""
        batch_count = (
            -(-self._count_epoch_rows() // self._count_rows_per_step()) * self.args.gradient_accumulation_steps
        )
        return DataLoader(range(batch_count), generator=torch.Generator())  # type: ignore[arg-type]

    def num_examples(self, dataloader: Any) -> int:
        """Return the number of rows in an epoch of `dataloader`."""
        is_placeholder = isinstance(getattr(dataloader, "dataset", None), range)
        return self._count_epoch_rows() if is_placeholder else super().num_examples(dataloader)

    def _start_run(self, dataloader: Any, plain_length: RunLength) -> RunLength:
        if self._syllabus_run is not None:
            self._syllabus_run.close()
        stored, step_count = self._load_resumed_state_dict(), plain_length.max_steps
        scheduler = self._build_task_scheduler(step_count, stored)
        run: SyllabusRun
        if scheduler.settings.signal_name in MIXTURE_SIGNALS:
            run = mixture_run = MixtureRun(self, scheduler, step_count, stored)
            mixture_run.loader.hashers = run.track_row_changes()
        else:
            run = BanditRun(self, scheduler, plain_length.row_count)
        if stored:
            run.load_state_dict(stored)
        self._syllabus_run = run
        return plain_length

    def _get_syllabus_run(self) -> SyllabusRun:
        assert self._syllabus_run is not None
        return self._syllabus_run

    # One step

    def _wrap_epoch(self, arguments: EpochArguments, run_epoch: Callable[[], None]) -> None:
        if self.state.global_step >= self.state.max_steps:  # resumed from the end, where Trainer would take a step
            self.control.should_training_stop = True
            return
        # Trainer would restore the random state only after the first batch has drawn from it.
        self._restore_random_state(arguments)
        run_epoch()

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        """Return the `num_batches` batches of the syllabus's next step with their item count, as `Trainer` does."""
        run = self._get_syllabus_run()
        batches = list(map(self._send_to_device, run.load_step(num_batches)))
        run.exchange_checksums(is_forced=False)
        return super().get_batch_samples(iter(batches), num_batches, device)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Run the next base class's step on one batch and return its loss. A bandit then measures progress."""
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._get_syllabus_run().complete_batch()
        return loss

    def _send_to_device(self, inputs: Any) -> Any:
        """Return a copy of the batch on the device, as Accelerate's loader would. `inputs` may be used again."""
        if self.args.device.type == "cpu":
            return copy(inputs)
        return send_to_device(copy(inputs), self.args.device, non_blocking=self.args.dataloader_pin_memory)

    def _compute_batch_loss(self, model: Any, inputs: Any) -> Tensor:
        with self.compute_loss_context_manager():
            return self.compute_loss(model, self._move_batch_to_device(self._send_to_device(inputs))).float().mean()

    def _on_optimizer_step(self) -> None:
        self._get_syllabus_run().complete_step()

    def _on_epoch_end(self) -> None:
        self._synchronize_state()

    def _synchronize_state(self) -> None:
        self._get_syllabus_run().exchange_checksums()

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **kwargs: Any,
    ) -> dict[str, float]:
        """Evaluate as `Trainer.evaluate` does.

        Args:
            eval_dataset: One dataset, or a dict of tasks. None: the constructor's `eval_dataset`.
            ignore_keys: Keys of the model's output to ignore.
            metric_key_prefix: The prefix of each metric's name.
            **kwargs: Passed to the `evaluate` of the next base class.

        Returns:
            The metrics. With a dict of tasks, `eval_loss` is the target task's loss, or else the mean over the tasks.
        """
        metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **kwargs)
        tasks, target = self.eval_dataset if eval_dataset is None else eval_dataset, self.syllabus_config.target_task
        if isinstance(tasks, dict):
            names = [f"{metric_key_prefix}_{task}_loss" for task in (tasks if target is None else [target])]
            if names and all(name in metrics for name in names):
                overall = {f"{metric_key_prefix}_loss": mean(metrics[name] for name in names)}
                metrics |= overall
                self.log(overall)
                self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, overall)
        return metrics

    # Logging and saving

    def _get_step_metrics(self) -> dict[str, float]:
        return get_task_metrics(self._get_syllabus_run())

    def _get_named_datasets(self) -> Mapping[str, Any]:
        return self.train_dataset

    def _get_state_dict(self) -> StateDict | None:
        return self._syllabus_run.state_dict() if self._syllabus_run else None

    def _before_model_save(self, directory: Path) -> None:
        super()._before_model_save(directory)
        if self.args.should_save and self._syllabus_run is not None:
            save_mixture(self.task_scheduler.get_mean_policy(), directory)

    def _build_card_section(self) -> list[str] | None:
        return format_card_section(self.syllabus_config, self.task_scheduler) if self._syllabus_run else None


class SyllabusTrainer(SyllabusMixin, Trainer):
    """A `Trainer` over a dict of named tasks, which learns how many of each step's rows to draw from each.

    Args:
        model: The model to train, unless `model_init` is given.
        args: The training arguments. A streaming task requires `max_steps`.
        data_collator: Builds a batch from a list of rows.
        train_dataset: The datasets of the tasks by name, each map-style or streaming, or one with a `task_column`.
        eval_dataset: One dataset, or a dict with a dataset for each task.
        processing_class: The tokenizer or processor, which is saved with the model.
        model_init: Returns a new model for each call of `train`.
        compute_loss_func: `(outputs, labels, num_items_in_batch) -> loss`.
        compute_metrics: Computes the evaluation metrics.
        callbacks: Additional callbacks.
        optimizers: The optimiser and the learning-rate scheduler.
        optimizer_cls_and_kwargs: The optimiser's class and keyword arguments.
        preprocess_logits_for_metrics: Transforms the logits of each evaluation step.
        syllabus_config: The syllabus's settings. None: the defaults.
        target_dataset: Rows that show what matters, and are never trained on.
        cost_func: Returns a batch's cost, above 0, by which its progress is divided.
        **kwargs: Passed to the next base class, where a subclass adds one.

    Raises:
        TypeError: `syllabus_config` is not a `SyllabusConfig`.
        ValueError: The tasks or arguments are unsupported.
        RuntimeError: The installed transformers is incompatible.
    """

    def __init__(
        self,
        model: PreTrainedModel | torch.nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., PreTrainedModel] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        syllabus_config: SyllabusConfig | None = None,
        target_dataset: Any = None,
        cost_func: Callable[[Mapping[str, Any]], float] = get_padded_length,
        **kwargs: Any,
    ) -> None:
        optional_arguments = select_given_arguments(
            data_collator=data_collator,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        super().__init__(
            model=model,
            args=args,
            train_dataset=train_dataset,
            syllabus_config=syllabus_config,
            target_dataset=target_dataset,
            cost_func=cost_func,
            **optional_arguments,
            **kwargs,
        )
