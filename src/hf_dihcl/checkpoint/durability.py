"""Flush files to the disk, so that a power cut cannot undo a save that has returned."""

import os
from contextlib import suppress
from pathlib import Path


def sync_file(path: Path) -> None:
    """Flush a file's content. A full disk may only be reported now."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def sync_entries(directory: Path) -> None:
    """Flush the names in `directory`, where the platform and the file system can do that."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_tree(directory: Path) -> None:
    """Flush every file under `directory`, and the directory's own name."""
    for parent, _, names in directory.walk():
        for name in names:
            sync_file(parent / name)
        sync_entries(parent)
    sync_entries(directory.parent)


def replace_durably(source: Path, target: Path) -> None:
    """Rename `source` to `target`, so that `target` has either its old content or all of the new one."""
    sync_file(source)
    source.replace(target)
    sync_entries(target.parent)
