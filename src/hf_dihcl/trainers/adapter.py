"""Every use of Trainer's private API, behind hooks and helpers that both trainers share."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any

import datasets
import transformers
from torch import Tensor
from transformers import Trainer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import has_length
from transformers.utils.hub import hf_api

from hf_dihcl.checkpoint.durability import sync_entries, sync_file, sync_tree
from hf_dihcl.utils.attributes import override_attributes

if TYPE_CHECKING:

    class _TrainerBase(Trainer): ...
else:
    _TrainerBase = object


@dataclass
class EpochArguments:
    """The arguments of `Trainer._run_epoch`. A hook may change them before it runs the epoch."""

    model: Any
    epoch: int
    train_dataloader: Any
    steps_in_epoch: int  # counts batches
    num_update_steps_per_epoch: int
    trial: Any
    ignore_keys_for_eval: list[str] | None
    start_time: float
    resume_from_checkpoint: str | None
    epochs_trained: int
    steps_trained_in_current_epoch: int  # counts batches

    @property
    def is_resumed_epoch(self) -> bool:
        """Whether this is the first epoch after resuming."""
        return self.resume_from_checkpoint is not None and self.epoch == self.epochs_trained


@dataclass(frozen=True)
class RunLength:
    """The result of `Trainer.set_initial_training_values`, in its order."""

    epoch_count: int
    steps_per_epoch: int
    row_count: int
    sample_count: float
    rows_per_step: int
    batches_per_epoch: int  # on one process
    max_steps: int


# The parameters of each private or undocumented method of Trainer that the trainers call or override.
TRAINER_SIGNATURES = frozendict(
    _clip_grad_norm=("model",),
    _get_collator_with_removed_columns=("data_collator", "description"),
    _get_grad_norm=("model", "grad_norm"),
    _get_output_dir=("trial",),
    _get_train_sampler=("train_dataset",),
    _hp_search_setup=("trial",),
    _init_training_state=(
        "max_steps",
        "num_update_steps_per_epoch",
        "num_train_epochs",
        "resume_from_checkpoint",
        "trial",
    ),
    _load_rng_state=("checkpoint",),
    _prepare_inputs=("inputs",),
    _push_from_checkpoint=("checkpoint_folder",),
    _remove_unused_columns=("dataset", "description"),
    _run_epoch=tuple(each.name for each in fields(EpochArguments)),
    _save_checkpoint=("model", "trial"),
    _save_rng_state=("output_dir",),
    _track_num_input_tokens=("inputs",),
    get_batch_samples=("epoch_iterator", "num_batches", "device"),
    save_model=("output_dir", "_internal_call"),
    set_initial_training_values=("args", "dataloader"),
)


def get_trainer_parameters(name: str) -> tuple[str, ...] | None:
    """Return the parameter names of the installed `Trainer`'s method `name`, or None if it has no such method."""
    method = getattr(Trainer, name, None)
    return None if method is None else tuple(inspect.signature(method).parameters)[1:]


def build_incompatible_hook_error(name: str) -> RuntimeError:
    """Return the error for a method of `Trainer` that no longer behaves as this release expects."""
    return RuntimeError(
        f"Trainer.{name} has changed in transformers {transformers.__version__}, and this release of hf-dihcl does "
        "not support the change. Upgrade hf-dihcl, or install transformers 5.27."
    )


def check_trainer_signatures() -> None:
    """Raise `RuntimeError` if a method of `Trainer` has lost a parameter. Added parameters are passed through."""
    for name, expected in TRAINER_SIGNATURES.items():
        if not set(expected) <= set(get_trainer_parameters(name) or ()):
            raise build_incompatible_hook_error(name)


def has_batch_overrides(trainer: Any) -> bool:
    """Return whether code other than Trainer's and this package's sees a batch between its collator and its loss."""
    classes = [
        cls for cls in type(trainer).__mro__ if cls is not Trainer and not cls.__module__.startswith("hf_dihcl.")
    ]
    names = "get_batch_samples", "training_step", "_prepare_inputs", "compute_loss"
    return any(name in vars(owner) for owner in (trainer, *classes) for name in names)


class TerminationSignal:
    """The SIGTERM handler of `enable_jit_checkpoint`, without the callback that saves in the middle of a step."""

    def __init__(self, callback: JITCheckpointCallback) -> None:
        self._callback, self.manager = callback, callback.jit_manager

    @property
    def is_received(self) -> bool:
        return self.manager.is_checkpoint_requested

    def clear(self) -> None:
        self.manager.is_checkpoint_requested = False

    def install_handler(self) -> None:
        if self.manager._original_sigterm_handler is None:
            self.manager.setup_signal_handler()

    def restore_handler(self) -> None:
        self._callback.on_train_end(None, None, None)
        self.manager._original_sigterm_handler = None


class _HubClientTrainer(Trainer):
    """Runs Trainer's two upload methods with the client of `TrainerAdapter._wrap_hub_client`.

    They have fixed ignore patterns, and take their client from the module-level function `hf_api`. So a copy of the
    function object runs with that one name rebound. Nothing in transformers is modified.
    """

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        return self._bind_hub_client("push_to_hub")(self, *args, **kwargs)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._bind_hub_client("_push_from_checkpoint")(self, *args, **kwargs)

    def _bind_hub_client(self, name: str) -> Callable[..., Any]:
        method = getattr(Trainer, name)
        if not isinstance(method, FunctionType) or "hf_api" not in method.__code__.co_names:
            raise build_incompatible_hook_error(name)
        namespace = method.__globals__ | {"hf_api": lambda: self._wrap_hub_client(hf_api())}
        return FunctionType(
            method.__code__, namespace, name, method.__defaults__, method.__closure__, method.__kwdefaults__
        )

    push_to_hub.__doc__ = Trainer.push_to_hub.__doc__
    push_to_hub.__signature__ = inspect.signature(Trainer.push_to_hub)  # type: ignore[attr-defined]


class TrainerAdapter(_TrainerBase):
    """A mixin that turns Trainer's private methods into hooks to override and helpers to call."""

    _is_random_state_restored = False
    _is_step_empty = False
    _is_loss_filter_suspended = False
    _last_grad_norm: Any = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # `_HubClientTrainer` does not call super(), so it must be the last class before Trainer. A mixin cannot
        # inherit its way there: it would precede, and so hide, the `push_to_hub` of `Other` in `(Mixin, Other)`.
        if issubclass(cls, Trainer) and not issubclass(cls, _HubClientTrainer):
            bases = cls.__bases__
            index = max(index for index, base in enumerate(bases) if issubclass(base, Trainer))
            index += bases[index] is not Trainer
            cls.__bases__ = (*bases[:index], _HubClientTrainer, *bases[index:])
        super().__init_subclass__(**kwargs)

    # Hooks

    def _wrap_epoch(self, arguments: EpochArguments, run_epoch: Callable[[], None]) -> None:
        """Run one epoch. `run_epoch` runs Trainer's own, with the values that `arguments` has by then."""
        run_epoch()

    def _wrap_checkpoint_save(self, checkpoint: Path, save_checkpoint: Callable[[], None]) -> None:
        """Save the directory `checkpoint`, on every process. `save_checkpoint` also pushes and rotates."""
        save_checkpoint()

    def _before_model_save(self, directory: Path) -> None:
        """Called on every process before a model is written to `directory`, for a checkpoint too."""

    def _wrap_hub_client(self, client: Any) -> Any:
        """Return the object whose `upload_folder` Trainer is to call, instead of that of the `HfApi` `client`."""
        return client

    def _check_dataloader(self, dataloader: Any) -> None:
        """Raise `ValueError` if the run cannot use the training loader. Called before Trainer measures it."""

    def _start_run(self, dataloader: Any, plain_length: RunLength) -> RunLength:
        """Prepare to train on `dataloader`, and return the length to count with. `auto_find_batch_size` repeats it."""
        return plain_length

    def _get_resume_position(self) -> tuple[int, int] | None:
        """Return the epoch to start in and its completed batches, or None to derive them from the global step."""
        return None

    def _list_searchable_names(self) -> list[str]:
        """Return the names that a hyperparameter search may set, besides the fields of `TrainingArguments`."""
        return []

    def _apply_trial_values(self, values: dict[str, Any]) -> None:
        """Called by every `train`, with the values of its trial, if any, for `_list_searchable_names`."""

    # Overrides

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Return Trainer's counts of epochs, steps and rows, as the curriculum adjusts them."""
        self._check_dataloader(dataloader)
        values = super().set_initial_training_values(args, dataloader)
        batch_count = len(dataloader) if has_length(dataloader) else args.max_steps * args.gradient_accumulation_steps
        steps_per_epoch = -(-batch_count // args.gradient_accumulation_steps)
        max_steps = args.max_steps if args.max_steps >= 0 else math.ceil(args.num_train_epochs * steps_per_epoch)
        if len(values) != len(fields(RunLength)) or values[-2:] != (batch_count, max_steps):
            raise build_incompatible_hook_error("set_initial_training_values")
        return astuple(self._start_run(dataloader, RunLength(*values)))

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        position = super()._init_training_state(*args, **kwargs)
        return self._get_resume_position() or position

    def _hp_search_setup(self, trial: Any) -> None:
        values: Mapping[str, Any] = {}
        names = [name for name in self._list_searchable_names() if name not in vars(type(self.args))]
        if trial is not None and self.hp_search_backend is not None:
            values = trial if isinstance(trial, Mapping) else self.hp_space(trial)
        # Trainer warns about each name that `args` lacks.
        with (
            override_attributes(self, hp_space=lambda _: values),
            override_attributes(self.args, **dict.fromkeys(names)),
        ):
            super()._hp_search_setup(trial)
        self._apply_trial_values({name: values[name] for name in names if name in values})

    def _clip_grad_norm(self, model: Any) -> Any:
        return None if self._is_step_empty else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        if not self._is_step_empty:
            self._last_grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        return self._last_grad_norm

    def _track_num_input_tokens(self, inputs: Any) -> None:
        self._resume_loss_filter()
        if len(inputs):  # an empty batch holds the position of one that was skipped
            super()._track_num_input_tokens(inputs)

    def _run_epoch(self, **kwargs: Any) -> None:
        arguments = EpochArguments(**{name: kwargs[name] for name in TRAINER_SIGNATURES["_run_epoch"]})
        run_epoch = super()._run_epoch
        try:
            self._wrap_epoch(arguments, lambda: run_epoch(**kwargs | vars(arguments)))
        finally:
            self._is_random_state_restored = False
            self._resume_loss_filter()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._is_random_state_restored:
            super()._load_rng_state(checkpoint)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        save_checkpoint, save_trainer_state = super()._save_checkpoint, self.state.save_to_json

        def complete_checkpoint(path: str) -> None:
            # This file marks the checkpoint as complete, and Trainer deletes older checkpoints next.
            sync_tree(checkpoint)
            save_trainer_state(path)
            sync_file(Path(path))
            sync_entries(checkpoint)

        with override_attributes(self.state, save_to_json=complete_checkpoint):
            self._wrap_checkpoint_save(checkpoint, lambda: save_checkpoint(model, trial, *args, **kwargs))

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # Trainer writes trainer_state.json next, so that file then implies that every process's files are complete.
        self.accelerator.wait_for_everyone()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model as `Trainer` does, with the curriculum's state, to `output_dir` or `args.output_dir`."""
        self._before_model_save(Path(output_dir or self.args.output_dir))
        # `save_pretrained` writes only on the first process, which would leave the other nodes' checkpoints empty.
        is_overridden = self.args.save_on_each_node and not self.is_distributed_loading_by_transformers
        with override_attributes(self.model, **{"should_save_on_this_rank": bool} if is_overridden else {}):
            super().save_model(output_dir, _internal_call=_internal_call)

    # Helpers

    @property
    def _loader_batch_size(self) -> int:
        """The batch size of the training loader, which `auto_find_batch_size` may have lowered."""
        return self._train_batch_size

    def _restore_random_state(self, arguments: EpochArguments) -> None:
        """Within `_wrap_epoch`: load a resumed run's random state now, and not when Trainer would."""
        if arguments.is_resumed_epoch:
            self._load_rng_state(arguments.resume_from_checkpoint)
            self._is_random_state_restored = True

    @property
    def _is_scheduler_created_by_trainer(self) -> bool:
        """Whether Trainer built `lr_scheduler`, and so builds another for the next run."""
        return self._created_lr_scheduler

    def _adopt_scheduler(self, scheduler: Any) -> None:
        """Use `scheduler` for this run only, as if Trainer had built it."""
        self.lr_scheduler, self._created_lr_scheduler = scheduler, True

    @contextmanager
    def _skip_optimizer_step(self, on_skipped: Callable[[], None]) -> Iterator[None]:
        """Within the context, Trainer's loop advances its counters and schedule, but neither clips nor updates.

        Callbacks that expect gradients are not called. `on_skipped` is called where the update would have been.
        """

        def report_skipped_step(*_: Any) -> Any:
            on_skipped()
            return self.control

        handler_methods = {"on_pre_optimizer_step": lambda *_: self.control, "on_optimizer_step": report_skipped_step}
        # Accelerate's optimizer does nothing while gradients are being accumulated.
        self.accelerator.sync_gradients = False
        # Otherwise the last update's fp16 overflow would hold the schedule back at this position too.
        self.optimizer._is_overflow = False
        with (
            override_attributes(self, _is_step_empty=True),
            override_attributes(self.callback_handler, **handler_methods),
        ):
            yield

    def _filter_loss_on_device(self, loss: Tensor) -> Tensor:
        """Apply `logging_nan_inf_filter` to the result of `training_step`, where Trainer would wait for the device."""
        if not self.args.logging_nan_inf_filter:
            return loss
        self.args.logging_nan_inf_filter, self._is_loss_filter_suspended = False, True
        if loss.is_cpu and math.isfinite(loss):
            return loss
        mean_loss = self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)
        return loss.where(loss == loss.nan_to_num(), mean_loss)

    def _resume_loss_filter(self) -> None:
        if self._is_loss_filter_suspended:
            self.args.logging_nan_inf_filter, self._is_loss_filter_suspended = True, False

    def _build_sampler(self, dataset: Any) -> Any:
        """Return the training sampler for `dataset`."""
        # `batch_rebalance` makes whole batches of one dataset. Grouping by length is its counterpart for an order.
        strategy = self.args.train_sampling_strategy.replace("batch_rebalance", "group_by_length")
        with override_attributes(self.args, train_sampling_strategy=strategy):
            return self._get_train_sampler(dataset)

    def _drop_unused_columns(self, dataset: Any) -> tuple[Any, Any]:
        """Return the dataset and the collator, one of which drops the columns that Trainer would drop."""
        if isinstance(dataset, datasets.Dataset):
            return self._remove_unused_columns(dataset, description="Training"), self.data_collator
        return dataset, self._get_collator_with_removed_columns(self.data_collator, description="Training")

    def _move_batch_to_device(self, inputs: Any) -> Any:
        return self._prepare_inputs(inputs)

    def _save_checkpoint_now(self) -> None:
        """Save a checkpoint of the current step. Every process must call this."""
        self._save_checkpoint(self.model_wrapped, None)

    def _take_termination_signal(self) -> TerminationSignal | None:
        """Remove the callback of `enable_jit_checkpoint`, and return its signal handler if it is enabled."""
        callback = self.pop_callback(JITCheckpointCallback)
        return None if callback is None else TerminationSignal(callback)
