"""The checkpoints in an output directory, and which of its states is the latest."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from hf_dihcl.checkpoint.storage import STATE_FILE, NewerFormatError, RunState, load_state, read_header

# A checkpoint has this prefix while another of the same step is being written.
REPLACED_PREFIX = "_replaced-"
CHECKPOINT_PATTERN = re.compile(rf"(?:{REPLACED_PREFIX})?checkpoint-(\d+)")


def list_checkpoints(output_directory: Path) -> dict[Path, int]:
    """Return the step in the name of each checkpoint directory, complete or not."""
    return {
        path: int(match[1])
        for path in sorted(output_directory.glob("*checkpoint-*"), reverse=True)
        if (match := CHECKPOINT_PATTERN.fullmatch(path.name)) and path.is_dir()
    }


def read_headers(output_directory: Path) -> dict[Path, RunState]:
    """Return the readable state headers of `output_directory` and its checkpoints, by directory.

    Raises:
        NewerFormatError: A later release wrote one of them.
    """
    headers = {}
    for directory in (output_directory, *list_checkpoints(output_directory)):
        try:
            headers[directory] = read_header(directory / STATE_FILE)
        except NewerFormatError:
            raise
        except OSError, ValueError:
            continue
    return headers


def choose_start_time(output_directory: Path) -> int:
    """Return a `RunState.start_time` that sorts after every state in `output_directory`."""
    start_times = [time.time_ns()]
    with suppress(NewerFormatError):
        start_times += [header.start_time + 1 for header in read_headers(output_directory).values()]
    return max(start_times)


def load_run(path: str | os.PathLike) -> RunState:
    """Read the state of a checkpoint, or the newest state of the latest run in an output directory.

    Raises:
        FileNotFoundError: `path` holds no state.
        ValueError: The state is damaged, or has a newer format.
    """
    path = Path(path)
    headers = read_headers(path)
    if (path / STATE_FILE).exists() and path not in headers:
        return load_state(path)  # raises the reason
    if not headers:
        return load_state(next((each for each in list_checkpoints(path) if (each / STATE_FILE).exists()), path))

    def get_sort_key(directory: Path) -> tuple[int, bool, int]:
        # Formats 1 and 2 have no start time. There the top-level state takes precedence.
        header = headers[directory]
        return header.start_time, header.start_time == 0 and directory == path, header.step

    return load_state(max(headers, key=get_sort_key))
