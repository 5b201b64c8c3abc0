"""Choose and check the checkpoint to resume from, with the same result on every process."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_dihcl.checkpoint.directory import REPLACED_PREFIX, list_checkpoints, read_headers
from hf_dihcl.checkpoint.fingerprint import Fingerprint, describe_difference, have_disjoint_columns
from hf_dihcl.checkpoint.integrity import RESTART_ADVICE, find_integrity_error, is_half_written, read_saved_step
from hf_dihcl.checkpoint.rotation import restore_backup
from hf_dihcl.checkpoint.storage import STATE_FILE, NewerFormatError, RunState, read_header

logger = logging.getLogger("hf_dihcl")


@dataclass(frozen=True)
class ProcessGroup:
    """The training processes.

    Attributes:
        index: The index of this process.
        count: The number of processes.
        should_save: Whether this process writes to its output directory.
        gather: A collective that returns every process's argument, in the order of the processes.
    """

    index: int = 0
    count: int = 1
    should_save: bool = True
    gather: Callable[[Any], list[Any]] = lambda value: [value]

    def gather_error(self, error: str | None) -> str | None:
        """Return the first error of any process."""
        return next(filter(None, self.gather(error)), None)


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint to resume from, or None to start from step 0, and the unusable ones that were skipped."""

    checkpoint: Path | None = None
    skipped_checkpoints: list[Path] = field(default_factory=list)


@dataclass(frozen=True, order=True)
class _StateId:
    """Identifies a saved state across nodes. Later states sort last."""

    start_time: int
    step: int
    run_id: str
    initial_step: int


class _Inventory:
    """The states in an output directory, on all processes. Its constructor and methods are collectives."""

    def __init__(self, output_directory: Path, processes: ProcessGroup) -> None:
        self.output_directory, self.processes, self.steps = (
            output_directory,
            processes,
            list_checkpoints(output_directory),
        )
        headers, error = {}, None
        try:
            headers = read_headers(output_directory)
        except NewerFormatError as format_error:
            error = str(format_error)
        if error := processes.gather_error(error):
            raise NewerFormatError(error)
        self.ids = {
            path: _StateId(header.start_time, header.step, header.run_id, header.initial_step)
            for path, header in headers.items()
        }
        self.all_ids = sorted(set().union(*processes.gather(set(self.ids.values()))), reverse=True)

    def find_last_good(self, run_id: str | None = None) -> Path | None:
        """Return the newest checkpoint that is intact on every process, of the run `run_id` or of any."""
        for state_id in self.all_ids:
            if run_id in (None, state_id.run_id):
                paths = (path for path in self.steps if self.ids.get(path) == state_id)
                path = next((path for path in paths if not self.find_error(path)), None)
                if all(self.processes.gather(path is not None)):
                    return path
        return None

    def find_error(self, checkpoint: Path) -> str | None:
        """Check `checkpoint` on this process alone."""
        return find_integrity_error(checkpoint, self.processes.index, self.processes.count)

    def build_advice(self) -> str:
        if path := self.find_last_good():
            return f"The last good checkpoint is {path}: pass that as resume_from_checkpoint."
        node_advice = " Nodes that share no directory need save_on_each_node=True." if self.processes.count > 1 else ""
        return f"{self.output_directory} holds no good checkpoint.{node_advice}"


def find_resume_point(
    resume_from_checkpoint: str | os.PathLike | bool,
    output_directory: Path,
    trainer: str,
    fingerprints: Mapping[str, Fingerprint],
    processes: ProcessGroup,
) -> ResumePoint:
    """Resolve `resume_from_checkpoint`. Every process must call this.

    Args:
        resume_from_checkpoint: A checkpoint's path, or True for the last good checkpoint of the latest run.
        output_directory: The directory that True refers to.
        trainer: The name of the trainer that resumes.
        fingerprints: The fingerprints of its training datasets.
        processes: The training processes.

    Raises:
        ValueError: On every process, if no checkpoint is usable, or it belongs to another trainer or other data.
    """
    if isinstance(resume_from_checkpoint, bool):
        point, message = _find_latest_point(_Inventory(output_directory, processes))
    else:
        point, message = ResumePoint(Path(resume_from_checkpoint)), None
        _check_named_checkpoint(Path(resume_from_checkpoint), processes)
    if (checkpoint := point.checkpoint) is not None:
        error = _find_compatibility_error(checkpoint, read_header(checkpoint / STATE_FILE), trainer, fingerprints)
        if error := processes.gather_error(error):
            raise ValueError(error)
    if message and processes.index == 0:
        logger.warning(message)
    if checkpoint is not None and resume_from_checkpoint is True:
        # `best_model_checkpoint` and rotation know a checkpoint by its original name.
        original = checkpoint.with_name(checkpoint.name.removeprefix(REPLACED_PREFIX))
        if original != checkpoint and processes.should_save:
            restore_backup(checkpoint)
        processes.gather(None)
        point = ResumePoint(original, [path for path in point.skipped_checkpoints if path != original])
    return point


def _check_named_checkpoint(checkpoint: Path, processes: ProcessGroup) -> None:
    error = processes.gather_error(find_integrity_error(checkpoint, processes.index, processes.count))
    if not error and len(steps := set(processes.gather(read_saved_step(checkpoint)))) > 1:
        error = f"{checkpoint} is incomplete: the nodes hold different steps, {steps}."
    if error:
        try:
            advice = _Inventory(checkpoint.parent, processes).build_advice()
        except NewerFormatError:
            raise ValueError(error) from None
        raise ValueError(f"{error} {advice}")


def _find_latest_point(inventory: _Inventory) -> tuple[ResumePoint, str | None]:
    """Return the resume point, and a log message if a checkpoint was skipped."""
    processes, ids, steps = inventory.processes, inventory.ids, inventory.steps
    run_id = inventory.all_ids[0].run_id if inventory.all_ids else None
    checkpoint = inventory.find_last_good(run_id)
    # The checkpoints that are, or may be, of the latest run and newer than `checkpoint`.
    skipped = [path for path in steps if path != checkpoint and (path not in ids or ids[path].run_id == run_id)]
    if checkpoint is not None:
        skipped = [
            path
            for path in skipped
            if (ids[path] >= ids[checkpoint] if path in ids else steps[path] >= steps[checkpoint])
        ]
    skipped.sort(key=steps.__getitem__, reverse=True)
    reason = processes.gather_error(next(filter(None, map(inventory.find_error, skipped)), None))
    names = ", ".join(sorted(set().union(*processes.gather({path.name for path in skipped}))))
    if names and not reason and checkpoint is None:
        reason = f"{names} in {inventory.output_directory} is incomplete: not every node has it."
    if checkpoint is not None:
        message = f"Resuming from {checkpoint}, and skipping {names}. {reason}" if reason else None
        return ResumePoint(checkpoint, skipped), message
    if _is_first_save_unfinished(inventory, skipped):
        message = f"Starting from step 0, because the run's first checkpoint was not finished. {reason}"
        return ResumePoint(None, skipped), message
    reason = reason or f"There is no checkpoint of the latest run in {inventory.output_directory}."
    raise ValueError(f"{reason} {inventory.build_advice()}")


def _is_first_save_unfinished(inventory: _Inventory, checkpoints: list[Path]) -> bool:
    """Return whether the latest run began at step 0, and each of its `checkpoints` is half-written on some node."""
    half_written = {path.name for path in checkpoints if is_half_written(path)}
    others = [path for path in checkpoints if path.name not in half_written]
    # A complete checkpoint without a state file is an earlier plain run's, if the latest run is known.
    others = [
        path for path in others if not inventory.all_ids or (path / STATE_FILE).exists() or not read_saved_step(path)
    ]
    is_evident = not any(map(inventory.find_error, others))
    results = inventory.processes.gather((half_written, {path.name for path in others}, is_evident))
    all_half_written = set().union(*(result[0] for result in results))
    began_at_zero = not inventory.all_ids or inventory.all_ids[0].initial_step == 0
    return (
        began_at_zero and bool(all_half_written) and all(ok and names <= all_half_written for _, names, ok in results)
    )


def _find_compatibility_error(
    checkpoint: Path, state: RunState, trainer: str, fingerprints: Mapping[str, Fingerprint]
) -> str | None:
    if state.trainer != trainer:
        return f"{checkpoint} comes from {state.trainer}. To start from it with {trainer}, {RESTART_ADVICE}"
    if list(state.fingerprints) != list(fingerprints):
        return (
            f"{checkpoint} was trained on the tasks {list(state.fingerprints)}, not {list(fingerprints)}. Pass the "
            "same ones, in that order."
        )
    for name, fingerprint in fingerprints.items():
        stored = state.fingerprints[name]
        difference = describe_difference(stored, fingerprint)
        if not difference and have_disjoint_columns(stored, fingerprint):
            difference = f"the columns {sorted(stored.sample_digests)}, not {sorted(fingerprint.sample_digests)}"
        if difference:
            return (
                f"In {checkpoint}, {name} had {difference}, so its state would belong to the wrong rows. Resume with "
                f"the same rows in the same order, or {RESTART_ADVICE}"
            )
    return None
