"""`DIHCLTrainer`: the hooks that connect a `DIHCLRun` to Trainer's own loop."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import fields, replace
from functools import cache
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import EvalPrediction, PreTrainedModel, Trainer, TrainerCallback, TrainingArguments

from hf_dihcl.checkpoint.fingerprint import Fingerprint, compute_fingerprint, is_stream
from hf_dihcl.checkpoint.table import SourceRows, build_table
from hf_dihcl.losses.readers import RowLossFunc
from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.sampling.steps import build_plain_steps
from hf_dihcl.trainers.adapter import EpochArguments, RunLength
from hf_dihcl.trainers.base import CurriculumTrainerMixin, select_given_arguments
from hf_dihcl.trainers.cpu_update import streamline_cpu_update
from hf_dihcl.trainers.dihcl_checks import check_dataloader, check_setup
from hf_dihcl.trainers.dihcl_config import DIHCLConfig
from hf_dihcl.trainers.dihcl_run import DIHCLRun
from hf_dihcl.trainers.direct_step import find_direct_step
from hf_dihcl.trainers.initial_scores import InitialScores
from hf_dihcl.trainers.interception import install_interceptor, mark_as_intercepted
from hf_dihcl.trainers.learning_rates import (
    advance_engine_schedule,
    advance_plain_schedule,
    build_episode_scheduler,
    has_plain_schedule,
    scale_update,
)
from hf_dihcl.trainers.loss_runner import LossCall
from hf_dihcl.trainers.padding_check import preserve_attributes
from hf_dihcl.trainers.recorder import Visits
from hf_dihcl.trainers.run_builder import build_run
from hf_dihcl.trainers.source_dataset import SourceDataset
from hf_dihcl.trainers.source_rows import add_index_column, may_transform_dataset, resolve_source_rows
from hf_dihcl.trainers.subset_sampler import SubsetSampler
from hf_dihcl.utils.attributes import override_attributes
from hf_dihcl.utils.state import StateDict

logger = logging.getLogger("hf_dihcl")


class DIHCLMixin(CurriculumTrainerMixin):
    """Adds the DIH curriculum to a subclass of `Trainer`, as in `class T(DIHCLMixin, Seq2SeqTrainer)`.

    Args:
        *args: The arguments of the other base class.
        dihcl_config: The curriculum's settings. None: the defaults.
        row_loss_func: `(outputs, inputs) -> losses` of shape `(row_count,)`, for a loss that cannot be split into
            rows automatically.
        **kwargs: The keyword arguments of the other base class.

    Raises:
        TypeError: `dihcl_config` is not a `DIHCLConfig`.
        ValueError: The dataset or the arguments are unsupported.
        RuntimeError: The installed transformers is incompatible.
    """

    _trainer_name = "DIHCLTrainer"
    train_dataset: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        install_interceptor(cls, "compute_loss", "_intercept_compute_loss")
        install_interceptor(cls, "training_step", "_intercept_training_step")
        install_interceptor(cls, "get_batch_samples", "_intercept_get_batch_samples")

    def __init__(
        self,
        *args: Any,
        dihcl_config: DIHCLConfig | None = None,
        row_loss_func: RowLossFunc | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(dihcl_config, DIHCLConfig | None):
            raise TypeError(f"dihcl_config must be a DIHCLConfig, not a {type(dihcl_config).__name__}.")
        self.dihcl_config, self.row_loss_func = dihcl_config or DIHCLConfig(), row_loss_func
        self._dihcl_run: DIHCLRun | None = None
        self._subset_sampler: SubsetSampler | None = None
        self._config_before_search: DIHCLConfig | None = None
        self._trial_scores: InitialScores | None = None
        self._count_parameters: Callable[..., int] | None = None
        self._step_context = ExitStack()  # from a step's batches to its optimizer step

        source = kwargs.get("train_dataset", next((arg for arg in args if isinstance(arg, datasets.Dataset)), None))
        indexed = add_index_column(source) if may_transform_dataset(type(self), DIHCLMixin) else source
        args = tuple(indexed if arg is source else arg for arg in args)
        super().__init__(*args, **kwargs | ({"train_dataset": indexed} if "train_dataset" in kwargs else {}))
        is_packed = bool(getattr(self.args, "packing", False))
        self.train_dataset, source_rows = resolve_source_rows(source, indexed, self.train_dataset, is_packed)
        self._constructed_dataset, self._constructed_source = self.train_dataset, (source, source_rows)

    def hardness_table(self) -> datasets.Dataset:
        """Return the scores of the latest run.

        Returns:
            One row for each row of the dataset that was passed in, in the same order. With several processes, the
            table is as of the last exchange between them. A stream has one row for each value of `id_column`, in the
            order of their first occurrence, and none without it.

        Raises:
            RuntimeError: `train` has not been called.
        """
        run = self._get_updated_run()
        return build_table(
            run.driver.get_scores(), run.get_source_rows(run.driver.get_identities()), self._get_class_names()
        )

    # The loss

    @mark_as_intercepted
    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Return the loss of the next base class. In a training step, its rows are measured and weighted.

        Args:
            model: The model.
            inputs: The batch.
            return_outputs: Whether to return the model's outputs too.
            num_items_in_batch: The number of targets in all batches of the step.
            **kwargs: Passed to the next base class.

        Returns:
            The loss, or the loss and the outputs.
        """
        kwargs |= {"num_items_in_batch": num_items_in_batch} | ({"return_outputs": True} if return_outputs else {})
        return self._intercept_compute_loss(super().compute_loss, model, inputs, **kwargs)

    @mark_as_intercepted
    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Tensor | int | None = None
    ) -> Tensor:
        """Run the forward and backward pass of the next base class, unless the batch was skipped.

        Args:
            model: The model.
            inputs: The batch, which is empty if it was skipped.
            num_items_in_batch: The number of targets in all batches of the step.

        Returns:
            An unbiased estimate of the loss that `Trainer` would log for the batch.
        """
        return self._intercept_training_step(super().training_step, model, inputs, num_items_in_batch)

    def _intercept_compute_loss(
        self, compute_loss: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        run = self._dihcl_run
        if run is None or (batch := run.batch) is None:
            return compute_loss(model, inputs, *args, **kwargs)
        call = LossCall(
            function=lambda model, inputs: compute_loss(model, inputs, *args, **kwargs),
            model=model,
            inputs=inputs,
            item_count=args[1] if len(args) > 1 else kwargs.get("num_items_in_batch"),
            returns_outputs=bool(args[0] if args else kwargs.get("return_outputs")),
        )
        # Without a batch, the `super()` calls within this one are passed through.
        with override_attributes(run, batch=None):
            return run.compute_loss(call, batch)

    def _intercept_training_step(
        self, training_step: Callable[..., Tensor], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        run = self._dihcl_run
        if run is None or not run.batches or run.is_in_training_step:
            return training_step(model, inputs, *args, **kwargs)
        if (batch := run.batches.popleft()) is not None:
            loss = run.run_training_step(batch, lambda: training_step(model, inputs, *args, **kwargs))
            return self._filter_loss_on_device(loss)
        if run.batches:
            return self._filter_loss_on_device(torch.zeros((), device=self.args.device))
        # The position's rows were trained on by an earlier step, whose loss is the estimate for it too.
        self._step_context.enter_context(self._skip_optimizer_step(self._on_optimizer_step))
        advance_engine_schedule(self.lr_scheduler)
        return self._filter_loss_on_device(torch.as_tensor(run.step_loss, device=self.args.device))

    # The rows

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        """Return Trainer's sampler, whose batches the default engine samples from. Epoch subsets restrict it."""
        sampler = super()._get_train_sampler(train_dataset)
        if not self.dihcl_config.uses_epoch_subsets:
            return sampler
        self._subset_sampler = SubsetSampler(
            sampler, len(self.train_dataset if train_dataset is None else train_dataset)
        )
        return self._subset_sampler

    @mark_as_intercepted
    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """Return the batches of the next step and their target count, with an empty dict for each skipped batch."""
        return self._intercept_get_batch_samples(super().get_batch_samples, epoch_iterator, num_batches, device)

    def _intercept_get_batch_samples(
        self,
        get_batch_samples: Callable[..., Any],
        epoch_iterator: Iterator[Any],
        num_batches: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[list[Any], Any]:
        run = self._dihcl_run
        if run is None or not run.is_in_epoch or run.is_in_get_batch_samples:
            return get_batch_samples(epoch_iterator, num_batches, *args, **kwargs)
        inputs, item_count = [batch.inputs for batch in run.load_next_step(num_batches)], None
        if inputs:
            with override_attributes(run, is_in_get_batch_samples=True):
                inputs, item_count = get_batch_samples(iter(inputs), len(inputs), *args, **kwargs)
            # A scheduler checks in the first step that the wrapper's own method has run.
            if self.state.global_step and (direct_step := find_direct_step(self.optimizer)):
                self._step_context.enter_context(override_attributes(self.optimizer, step=direct_step))
            if run.step.update_scale != 1:
                self._step_context.enter_context(scale_update(self.optimizer, run.step.update_scale))
        return [{}] * (len(run.batches) - len(inputs)) + inputs, item_count

    # The run

    def _check_setup(self) -> None:
        check_setup(self)

    def _check_dataloader(self, dataloader: Any) -> None:
        check_dataloader(dataloader, self.args, self.train_dataset)

    def _start_run(self, dataloader: Any, plain_length: RunLength) -> RunLength:
        source = self._describe_source()
        if source.rows.unit != "row" and self.is_world_process_zero():
            logger.warning(
                f"The trainer rebuilt its dataset, so each entry of the hardness table is a {source.rows.unit}, "
                "and `index` is its position in trainer.train_dataset."
            )
        stored, path = self._load_resumed_state_dict(), self.dihcl_config.initial_scores_path
        # A checkpoint holds the initial scores of all rows but those that a stream has yet to yield.
        is_path_needed = path is not None and (stored is None or is_stream(self.train_dataset))
        initial_scores = InitialScores.load(path) if path and is_path_needed else self._trial_scores
        self._dihcl_run = build_run(
            self,
            dataloader,
            plain_length,
            self._loader_batch_size,
            self._data_seed,
            self._subset_sampler,
            stored,
            source,
            initial_scores,
        )
        return self._dihcl_run.driver.length

    def _get_resume_position(self) -> tuple[int, int]:
        curriculum = self._get_run().curriculum
        if curriculum.state.is_epoch_complete:
            return curriculum.epoch + 1, 0
        return curriculum.epoch, curriculum.state.epoch_steps[-1] * self.args.gradient_accumulation_steps

    def _wrap_epoch(self, arguments: EpochArguments, run_epoch: Callable[[], None]) -> None:
        run = self._get_run()
        if self.state.global_step >= self.state.max_steps:  # resumed from the end, where Trainer takes one more step
            self.control.should_training_stop = True
            return
        # Trainer walks the whole model to count its parameters in every step, which can cost more than the curriculum.
        count_parameters = cache(self.model.num_parameters) if hasattr(self.model, "num_parameters") else None
        is_on_cpu = self.args.device.type == "cpu"
        with (
            override_attributes(self, _count_parameters=count_parameters),
            streamline_cpu_update(self.accelerator, self.optimizer) if is_on_cpu else nullcontext(),
            self._step_context,
            run.enter_epoch(arguments.epoch),
        ):
            if run.curriculum.epoch < arguments.epoch:
                self._restore_random_state(arguments)
                run.start_epoch(lambda order: self._score_rows(arguments.model, order))
            run.epoch_metrics = run.curriculum.get_epoch_metrics()
            # The batches come from `get_batch_samples`, so Trainer's loop gets a placeholder to count with.
            arguments.steps_in_epoch = batch_count = run.driver.count_batches()
            arguments.num_update_steps_per_epoch = -(-batch_count // self.args.gradient_accumulation_steps)
            arguments.train_dataloader = DataLoader(range(batch_count), generator=torch.Generator())  # type: ignore[arg-type]
            run_epoch()

    def _score_rows(self, model: nn.Module, order: EpochOrder) -> Visits:
        """Measure the batches of `order` in evaluation mode."""
        run, steps = self._get_run(), build_plain_steps(replace(order, accumulation_steps=1))
        model.eval()
        run.loader.start(lambda: steps)
        for step in steps:
            (batch,) = run.loader.load_step(step)
            with override_attributes(run, is_in_get_batch_samples=True):
                (inputs,), item_count = self.get_batch_samples(iter([batch.inputs]), 1, self.args.device)
            with run.enter_scoring_pass(batch), preserve_attributes(self), self.compute_loss_context_manager():
                self.compute_loss(model, self._move_batch_to_device(inputs), num_items_in_batch=item_count)
        visits = run.recorder.exchange()
        assert visits is not None
        return visits

    def _on_optimizer_step(self) -> None:
        self._step_context.close()
        run = self._get_run()
        plain_step = run.get_plain_step()
        run.complete_step(float(self.optimizer.param_groups[0]["lr"]))
        if run.get_plain_step() > plain_step + 1 and has_plain_schedule(
            self.args, self._is_scheduler_created_by_trainer
        ):
            advance_plain_schedule(self.lr_scheduler, run.get_plain_step() - plain_step - 1)

    def _on_epoch_end(self) -> None:
        self._get_run().end_epoch(is_run_ending=self.control.should_training_stop)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Return the paper's cyclic schedule if `episode_final_learning_rate` is set, and Trainer's otherwise."""
        if self.lr_scheduler is None and (run := self._dihcl_run) is not None:
            if scheduler := build_episode_scheduler(
                run.config, run.curriculum, optimizer or self.optimizer, self.args.learning_rate
            ):
                self._adopt_scheduler(scheduler)
            elif has_plain_schedule(self.args, is_created_by_trainer=True) and run.config.uses_epoch_subsets:
                num_training_steps = run.driver.setup.plain_length.max_steps
        return super().create_scheduler(num_training_steps, optimizer)

    def _get_run(self) -> DIHCLRun:
        if self._dihcl_run is None:
            raise RuntimeError("There is no hardness before train() has run. For a saved run, use load_hardness_table.")
        return self._dihcl_run

    def _get_updated_run(self) -> DIHCLRun:
        """Return the latest run, with all measurements that can be read without a collective."""
        if self.args.world_size == 1:
            self._get_run().exchange_visits()
        return self._get_run()

    def _describe_source(self) -> SourceDataset:
        assert self._run_header is not None
        dataset, rows = self.train_dataset, SourceRows()
        if dataset is self._constructed_dataset and self._constructed_source[0] is not None:
            dataset, rows = self._constructed_source
        return SourceDataset(dataset, rows, self._run_header.fingerprints["train_dataset"], self.dihcl_config.id_column)

    def _compute_fingerprint(self, dataset: Any) -> Fingerprint:
        # Reading ahead would consume the rows of a stream that cannot restart.
        return Fingerprint(None, {}) if is_stream(dataset) else compute_fingerprint(dataset)

    def _reduce_fingerprint(self, fingerprint: Fingerprint) -> Fingerprint:
        return fingerprint.remove_column_digests() if self._get_run().is_partial else fingerprint

    # Hyperparameter search

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        """Search as `Trainer` does, with its arguments and result. `hp_space` may name the fields of `DIHCLConfig`."""
        config = self.dihcl_config
        with override_attributes(self, dihcl_config=config, _config_before_search=config, _trial_scores=None):
            return super().hyperparameter_search(*args, **kwargs)

    def _keep_trial_scores(self) -> None:
        """Keep the scores of the trial that has fitted its rows best, for the later ones."""
        run = self._get_updated_run()
        fingerprint = self._reduce_fingerprint(run.driver.setup.source.trained_fingerprint)
        scores = InitialScores.from_state_dict(run.state_dict(), fingerprint)
        if np.isfinite(scores.scores).any() and not run.curriculum.scores.state.is_diverged:
            candidates = filter(None, (self._trial_scores, scores))
            self._trial_scores = min(candidates, key=lambda each: float(np.nanmedian(each.scores)))

    def _list_searchable_names(self) -> list[str]:
        return [each.name for each in fields(DIHCLConfig)]

    def _apply_trial_values(self, values: dict[str, Any]) -> None:
        # The usual way to apply a search's best values is to set them on `args`.
        names = set(self._list_searchable_names()) - {each.name for each in fields(self.args)}
        values = {name: value for name, value in vars(self.args).items() if name in names} | values
        if values or self._config_before_search:
            self.dihcl_config = replace(self._config_before_search or self.dihcl_config, **values)

    # Logging, saving and pushing

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Return Trainer's estimate for the batch `inputs`, with the parameters counted once an epoch."""
        if self._count_parameters is None:
            return super().floating_point_ops(inputs)
        with override_attributes(self.model, num_parameters=self._count_parameters):
            return super().floating_point_ops(inputs)

    def _get_step_metrics(self) -> dict[str, float]:
        run = self._get_run()
        if run.loss_runner.trl_metrics:
            run.loss_runner.trl_metrics.correct_metrics()
        return {
            f"dihcl/{name}": value
            for name, value in (run.curriculum.get_selection_metrics() | run.epoch_metrics).items()
        }

    def _get_final_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        run = self._get_updated_run()
        visit_count, seconds = run.curriculum.state.visits - run.initial_visits, max(metrics["train_runtime"], 1e-9)
        own_metrics = run.build_summary().get_metrics() | {"selection_seconds": round(run.selection_seconds, 3)}
        return {"train_samples_per_second": round(visit_count / seconds, 3)} | {
            f"dihcl/{k}": v for k, v in own_metrics.items()
        }

    def _on_run_end(self) -> None:
        if self.state.is_hyper_param_search and self._config_before_search and self.dihcl_config.share_trial_scores:
            self._keep_trial_scores()
        if self.is_world_process_zero() and not self.state.is_hyper_param_search:
            logger.warning(self._get_updated_run().build_summary().format_log_message(self.args.output_dir))

    def _synchronize_state(self) -> None:
        self._get_run().exchange_visits()

    def _get_named_datasets(self) -> Mapping[str, Any]:
        return {"train_dataset": self.train_dataset}

    def _get_state_dict(self) -> StateDict | None:
        if self._dihcl_run is None:
            return None
        return self._get_updated_run().state_dict() | {"class_names": self._get_class_names()}

    def _get_class_names(self) -> list[str]:
        labels = getattr(getattr(self.model, "config", None), "id2label", None) or {}
        return [str(labels.get(index, index)) for index in range(len(labels))]

    def _build_card_section(self) -> list[str] | None:
        return None if self._dihcl_run is None else self._get_updated_run().build_summary().format_card_section()

    def _get_table_to_push(self) -> datasets.Dataset | None:
        return self.hardness_table() if self.dihcl_config.push_scores and self._dihcl_run is not None else None


class DIHCLTrainer(DIHCLMixin, Trainer):
    """A `Trainer` that skips the rows that no longer teach, and most padding, with the same expected gradient.

    Args:
        model: The model to train, unless `model_init` is given.
        args: The training arguments.
        data_collator: Builds a batch from a list of rows.
        train_dataset: A map-style dataset or a stream.
        eval_dataset: One dataset, or a dict of named datasets.
        processing_class: The tokenizer or processor, which is saved with the model.
        model_init: Returns a new model for each call of `train`.
        compute_loss_func: `(outputs, labels, num_items_in_batch) -> loss`.
        compute_metrics: Computes the evaluation metrics.
        callbacks: Additional callbacks.
        optimizers: The optimizer and the learning rate scheduler.
        optimizer_cls_and_kwargs: The optimizer's class and keyword arguments.
        preprocess_logits_for_metrics: Transforms the logits of each evaluation step.
        dihcl_config: The curriculum's settings. None: the defaults.
        row_loss_func: `(outputs, inputs) -> losses` of shape `(row_count,)`, for a loss that cannot be split into
            rows automatically.
        **kwargs: Passed to the next base class, where a subclass adds one.

    Raises:
        TypeError: `dihcl_config` is not a `DIHCLConfig`.
        ValueError: The dataset or the arguments are unsupported.
        RuntimeError: The installed transformers is incompatible.
    """

    def __init__(
        self,
        model: PreTrainedModel | nn.Module | None = None,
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
        dihcl_config: DIHCLConfig | None = None,
        row_loss_func: RowLossFunc | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs |= select_given_arguments(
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
            dihcl_config=dihcl_config,
            row_loss_func=row_loss_func,
            **kwargs,
        )
