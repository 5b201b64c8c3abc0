"""Keep a complete checkpoint on disk while Trainer overwrites and rotates checkpoints."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from hf_dihcl.checkpoint.directory import REPLACED_PREFIX, list_checkpoints, read_headers
from hf_dihcl.checkpoint.integrity import TRAINER_STATE_FILE, is_half_written, read_saved_step

# Trainer ignores modification times that span less than one second.
MTIME_INTERVAL_SECONDS = 2


def back_up_checkpoint(checkpoint: Path) -> None:
    """Rename a complete `checkpoint` that is about to be overwritten, since Trainer writes in place."""
    if read_saved_step(checkpoint) is None:
        (checkpoint / TRAINER_STATE_FILE).unlink(missing_ok=True)
        return
    backup = checkpoint.with_name(REPLACED_PREFIX + checkpoint.name)
    shutil.rmtree(backup, ignore_errors=True)
    checkpoint.rename(backup)


def restore_backup(backup: Path) -> None:
    """Give `backup` its original name, and delete its unfinished replacement."""
    checkpoint = backup.with_name(backup.name.removeprefix(REPLACED_PREFIX))
    shutil.rmtree(checkpoint, ignore_errors=True)
    backup.rename(checkpoint)


def delete_backups(output_directory: Path) -> None:
    """Delete every backup, once a newer checkpoint is complete."""
    for backup in output_directory.glob(f"{REPLACED_PREFIX}checkpoint-*"):
        shutil.rmtree(backup, ignore_errors=True)


def prepare_rotation(output_directory: Path, skipped_checkpoints: list[Path]) -> None:
    """Make Trainer's rotation delete broken checkpoints first, then those of earlier runs, then this run's.

    Trainer sorts by modification time, which a copy of the directory loses, or else by step. Half-written checkpoints
    among `skipped_checkpoints` are deleted, and the other directories are backdated into the right order.
    """
    for checkpoint in skipped_checkpoints:
        if checkpoint.is_dir() and is_half_written(checkpoint):
            shutil.rmtree(checkpoint, ignore_errors=True)
    steps = list_checkpoints(output_directory)
    start_times = {path: header.start_time for path, header in read_headers(output_directory).items()}

    def get_sort_key(path: Path) -> tuple[bool, int, int]:
        return (
            path not in skipped_checkpoints and read_saved_step(path) is not None,
            start_times.get(path, 0),
            steps[path],
        )

    with suppress(OSError):
        mtime = min((path.stat().st_mtime for path in steps), default=0.0)
        for path in sorted(steps, key=get_sort_key, reverse=True):
            mtime -= MTIME_INTERVAL_SECONDS
            os.utime(path, (mtime, mtime))
