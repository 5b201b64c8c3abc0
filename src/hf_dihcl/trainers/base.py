"""What both trainers add to Trainer: stored state, resuming, logged metrics, the model card and private uploads."""

import logging
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import datasets
from accelerate.utils import gather_object
from transformers import TrainerCallback
from transformers.trainer_utils import TrainOutput

from hf_dihcl.checkpoint.directory import choose_start_time
from hf_dihcl.checkpoint.fingerprint import Fingerprint, compute_fingerprint
from hf_dihcl.checkpoint.marks import TABLE_FILE, save_marked_table
from hf_dihcl.checkpoint.resume import ProcessGroup, ResumePoint, find_resume_point
from hf_dihcl.checkpoint.rotation import back_up_checkpoint, delete_backups, prepare_rotation
from hf_dihcl.checkpoint.storage import STATE_FILE, NewerFormatError, RunState, load_state, read_header, save_state
from hf_dihcl.trainers.adapter import TrainerAdapter, check_trainer_signatures
from hf_dihcl.trainers.hub import FilteredHubClient
from hf_dihcl.trainers.interruption import SavePointCallback
from hf_dihcl.trainers.model_card import has_card_section, write_card_section
from hf_dihcl.utils.state import StateDict

logger = logging.getLogger("hf_dihcl")


def select_given_arguments(**arguments: Any) -> dict[str, Any]:
    """Return those that the user has set, since a base class may accept only some of Trainer's arguments."""
    return {
        name: value
        for name, value in arguments.items()
        if value is not None and not (name == "optimizers" and value == (None, None))
    }


class CurriculumTrainerMixin(TrainerAdapter, ABC):
    """The base of both trainers. A subclass sets `_trainer_name`, and defines the abstract hooks."""

    _trainer_name: ClassVar[str]  # as stored in the state file

    @abstractmethod
    def _check_setup(self) -> None:
        """Raise `ValueError` for an unsupported set-up. Called by the constructor, and again by `train`."""

    @abstractmethod
    def _get_named_datasets(self) -> Mapping[str, Any]:
        """Return the training datasets to fingerprint, by name."""

    @abstractmethod
    def _get_state_dict(self) -> StateDict | None:
        """Return the nested state to store, or None before training. Only the processes that save call this."""

    @abstractmethod
    def _build_card_section(self) -> list[str] | None:
        """Return the paragraphs of the model card's section, or None before training."""

    @abstractmethod
    def _get_step_metrics(self) -> dict[str, float]:
        """Return the metrics to log with each training loss."""

    @abstractmethod
    def _on_optimizer_step(self) -> None:
        """Called on every process after each optimiser step, before the user's callbacks."""

    def _compute_fingerprint(self, dataset: Any) -> Fingerprint:
        """Return what identifies one of `_get_named_datasets`. It is hashed now, so that no save has to wait."""
        return Fingerprint(**compute_fingerprint(dataset).state_dict())

    def _reduce_fingerprint(self, fingerprint: Fingerprint) -> Fingerprint:
        """Return the part of `fingerprint` that is to be stored."""
        return fingerprint

    def _on_run_end(self) -> None:
        """Called on every process when `train` has finished."""

    def _on_epoch_end(self) -> None:
        """Called on every process at the end of each epoch, before the user's callbacks."""

    def _synchronize_state(self) -> None:
        """Called on every process before a checkpoint is saved, so it may run collectives."""

    def _get_final_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return the metrics to merge into Trainer's `metrics` for the whole run."""
        return {}

    def _get_table_to_push(self) -> datasets.Dataset | None:
        """Return the score table if the user asked to upload scores. None keeps every score and report private."""
        return None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_trainer_signatures()
        self._run_header: RunState | None = None  # the current run, without arrays or metadata
        self._resume_point = ResumePoint()
        self._last_saved_step: int | None = None
        super().__init__(*args, **kwargs)
        self._check_parallelism()
        self._check_setup()
        self.callback_handler.callbacks.insert(0, _HookCallback(self))
        self.add_callback(SavePointCallback(self))

    @property
    def _data_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    @property
    def _process_group(self) -> ProcessGroup:
        args = self.args
        return ProcessGroup(args.process_index, args.world_size, args.should_save, lambda value: gather_object([value]))

    def _check_parallelism(self) -> None:
        config = getattr(self.accelerator, "parallelism_config", None)
        if config is not None and (config.cp_enabled or config.sp_enabled):
            raise ValueError(
                f"parallelism_config has cp_size={config.cp_size} and sp_size={config.sp_size}, but context and "
                "sequence parallelism split a row's loss between processes. Set both to 1."
            )

    # Training and resuming

    def train(
        self,
        resume_from_checkpoint: str | os.PathLike | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        **kwargs: Any,
    ) -> TrainOutput:
        """Train as `Trainer.train` does.

        Args:
            resume_from_checkpoint: A checkpoint's path, or True for the last good checkpoint of the latest run in
                `args.output_dir`.
            trial: The trial of a hyperparameter search.
            ignore_keys_for_eval: Keys of the model's output to ignore in evaluations during training.
            **kwargs: Passed to the `train` of the next base class.

        Returns:
            The global step, the mean training loss and the run's metrics.

        Raises:
            ValueError: The set-up is unsupported, or the checkpoint is damaged or belongs to other data.
        """
        if self.train_dataset is None:
            raise ValueError("train() requires a train_dataset, but train_dataset=None.")
        self._check_parallelism()
        self._check_setup()
        self._begin_run(resume_from_checkpoint)
        checkpoint = self._resume_point.checkpoint
        options = {"trial": trial, "ignore_keys_for_eval": ignore_keys_for_eval}
        options = {name: value for name, value in options.items() if value is not None}
        output = super().train(None if checkpoint is None else str(checkpoint), **options, **kwargs)
        output.metrics.update(self._get_final_metrics(output.metrics))
        self._on_run_end()
        return output

    def _begin_run(self, resume_from_checkpoint: str | os.PathLike | bool | None) -> None:
        output_directory, processes = Path(self.args.output_dir), self._process_group
        fingerprints = {name: self._compute_fingerprint(data) for name, data in self._get_named_datasets().items()}
        point = ResumePoint()
        if resume_from_checkpoint:
            if self.args.ignore_data_skip:
                raise ValueError(
                    f"`ignore_data_skip=True` is not supported with `resume_from_checkpoint={resume_from_checkpoint!r}`"
                    ", because batches that were already trained on would be repeated. Set `ignore_data_skip=False`."
                )
            point = find_resume_point(
                resume_from_checkpoint, output_directory, self._trainer_name, fingerprints, processes
            )
        # uuid4 reads the operating system's entropy, so no seeded generator is involved.
        run_ids, start_times = zip(
            *processes.gather((uuid.uuid4().hex, choose_start_time(output_directory))), strict=True
        )
        header = RunState(self._trainer_name, 0, processes.count, fingerprints, run_id=run_ids[0])
        header.start_time = max(start_times)
        if point.checkpoint is not None:
            resumed_header = read_header(point.checkpoint / STATE_FILE)
            header.run_id, header.initial_step = resumed_header.run_id, resumed_header.step
            header.start_time = max(header.start_time, resumed_header.start_time + 1)
        self._run_header, self._resume_point, self._last_saved_step = header, point, None

    def _load_resumed_state_dict(self) -> StateDict | None:
        """Read the state that `train` resumes from, or return None for a new run. Each call returns new arrays."""
        checkpoint = self._resume_point.checkpoint
        return None if checkpoint is None else load_state(checkpoint).decode_state_dict()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Add the curriculum's metrics to `logs`, and log them as `Trainer` does."""
        if self._run_header is not None and self.is_in_train:
            if "loss" in logs:
                logs.update(self._get_step_metrics())
            elif "train_runtime" in logs and "total_flos" in logs:  # not an evaluation with the prefix "train"
                logs.update(self._get_final_metrics(logs))
        super().log(logs, *args, **kwargs)

    # Saving

    def _wrap_checkpoint_save(self, checkpoint: Path, save_checkpoint: Callable[[], None]) -> None:
        self._synchronize_state()
        if self.args.should_save:
            if self._last_saved_step is None and self.args.save_total_limit:
                with suppress(NewerFormatError):
                    prepare_rotation(checkpoint.parent, self._resume_point.skipped_checkpoints)
            back_up_checkpoint(checkpoint)
        self.accelerator.wait_for_everyone()
        save_checkpoint()
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            delete_backups(checkpoint.parent)
        self._last_saved_step = self.state.global_step

    def _before_model_save(self, directory: Path) -> None:
        # The state is written first, so it exists before a checkpoint looks complete, is rotated, or is pushed.
        if self.args.should_save and self._run_header is not None and (state_dict := self._get_state_dict()):
            state = replace(self._run_header, step=self.state.global_step)
            state.fingerprints = {name: self._reduce_fingerprint(x) for name, x in state.fingerprints.items()}
            state.encode_state_dict(state_dict)
            save_state(state, directory)

    def _save_final_state(self) -> None:
        """Write the state to the output directory. Trainer writes nothing here, so a failure is only a warning."""
        output_directory = Path(self.args.output_dir)
        try:
            self._before_model_save(output_directory)
            self._refresh_card_section()
        except OSError as error:
            logger.warning(f"The run's final state was not saved in {output_directory}. Call save_model(). {error}")
            # An earlier run's state must not pass for this run's.
            with suppress(OSError, ValueError):
                if self._run_header and read_header(output_directory / STATE_FILE).run_id != self._run_header.run_id:
                    (output_directory / STATE_FILE).unlink()

    # The model card and the Hub

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the card of `Trainer.create_model_card`, whose arguments it takes, with a section on the curriculum."""
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero() and (section := self._build_card_section()):
            write_card_section(Path(self.args.output_dir, "README.md"), section)

    def _refresh_card_section(self) -> None:
        """Replace the section that an earlier run or step left in the card."""
        path = Path(self.args.output_dir, "README.md")
        if self.is_world_process_zero() and has_card_section(path) and (section := self._build_card_section()):
            write_card_section(path, section)

    def _wrap_hub_client(self, client: Any) -> FilteredHubClient:
        return FilteredHubClient(client, self._prepare_upload)

    def _prepare_upload(self, directory: Path) -> str | None:
        """Update the card and the table, and return the ID of the run whose scores may be uploaded, if any."""
        is_output_directory = directory == Path(self.args.output_dir)
        if is_output_directory:
            self._refresh_card_section()
        if self._run_header is None or (table := self._get_table_to_push()) is None:
            return None
        if is_output_directory:
            save_marked_table(table.with_format("arrow")[:], directory / TABLE_FILE, self._run_header.run_id)
        return self._run_header.run_id


class _HookCallback(TrainerCallback):
    """Forwards the events of Trainer's loop that no method marks."""

    def __init__(self, trainer: CurriculumTrainerMixin) -> None:
        self.trainer = trainer

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._on_optimizer_step()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._on_epoch_end()
