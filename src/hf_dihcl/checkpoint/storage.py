"""A run's state file: safetensors arrays, and a JSON header with a format version and checksums."""

import hashlib
import json
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from hf_dihcl.checkpoint.durability import replace_durably
from hf_dihcl.checkpoint.fingerprint import Fingerprint
from hf_dihcl.checkpoint.migrations import migrate
from hf_dihcl.checkpoint.schema import FINGERPRINT_KEYS, HEADER_KEYS, KEY_TABLES, Arrays, decode, encode
from hf_dihcl.checkpoint.sparse_arrays import compress_arrays, expand_arrays
from hf_dihcl.utils.state import StateDict

FORMAT = 7
# Trainer excludes top-level names that start with an underscore from its uploads.
STATE_FILE = "_dihcl_state.safetensors"
MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors


class NewerFormatError(ValueError):
    """The state file is intact, but a later release wrote it."""


@dataclass
class RunState:
    """The content of a state file.

    Attributes:
        trainer: `"DIHCLTrainer"` or `"SyllabusTrainer"`.
        step: The global step at which the state was saved.
        process_count: The number of training processes.
        fingerprints: The fingerprint of each training dataset, by name.
        arrays: The trainer's arrays, by stored key.
        metadata: The trainer's JSON values, by stored key.
        run_id: Identifies the run. Resuming keeps it.
        start_time: When the `train()` call that saved the state began, in nanoseconds. It exceeds that of every
            state that was in the output directory then, whatever the clock says. 0 in formats 1 and 2.
        initial_step: The global step at which that call began.
    """

    trainer: str
    step: int
    process_count: int
    fingerprints: dict[str, Fingerprint]
    arrays: Arrays = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    run_id: str = ""
    start_time: int = 0
    initial_step: int = 0

    def encode_state_dict(self, state_dict: StateDict) -> None:
        """Set `arrays` and `metadata` from the trainer's nested state dict."""
        self.arrays, self.metadata = encode(KEY_TABLES[self.trainer], state_dict)

    def decode_state_dict(self) -> StateDict:
        """Return the trainer's nested state dict."""
        return decode(KEY_TABLES[self.trainer], self.arrays, self.metadata)


def save_state(state: RunState, directory: str | os.PathLike) -> None:
    """Write the state file of `directory` atomically."""
    arrays = compress_arrays({key: np.asarray(array, order="C") for key, array in state.arrays.items()})
    header = {key: getattr(state, name) for key, name in HEADER_KEYS.items()}
    header["data"] = {
        name: encode(FINGERPRINT_KEYS, value.state_dict())[1] for name, value in state.fingerprints.items()
    }
    text = json.dumps(header, default=np.generic.item)
    entries = {
        "format": str(FORMAT),
        "facts": text,
        "checksum": _compute_checksum(arrays, text),
        "header_checksum": _compute_checksum({}, f"{FORMAT}{text}"),
    }
    path = Path(directory, STATE_FILE)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{STATE_FILE}.{os.getpid()}.partial")
    try:
        save_file(arrays, partial_path, entries)
        replace_durably(partial_path, path)
    except SafetensorError as error:
        raise OSError(f"Could not write {path}: {error}") from error
    finally:
        partial_path.unlink(missing_ok=True)


def load_state(directory: str | os.PathLike) -> RunState:
    """Read the state file of `directory`, in the current format.

    Raises:
        FileNotFoundError: There is no state file.
        ValueError: The file is damaged, or has a newer format.
    """
    path = Path(directory, STATE_FILE)
    if not path.is_file():
        raise FileNotFoundError(f"{directory} holds no run of DIHCLTrainer or SyllabusTrainer: it has no {STATE_FILE}.")
    entries = read_state_entries(path)
    state, version = _parse_header(path, entries)
    try:
        with safe_open(path, "numpy") as file:
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is cut short or damaged.") from error
    if entries["checksum"] != _compute_checksum(arrays, entries["facts"]):
        raise ValueError(f"{path} is damaged: its checksum does not match.")
    # No checksum covers the version of formats 1 and 2, which differ by this array.
    if version < 3 and "visited.values" in arrays and ("tracker.wrong_share" in arrays) != (version == 2):
        raise ValueError(f"{path} is damaged: it has format {version}, and the arrays of another format.")
    state.arrays, state.metadata = migrate(state.trainer, (expand_arrays(arrays), state.metadata), version, FORMAT)
    return state


def read_header(path: Path) -> RunState:
    """Read the state file at `path` without its arrays. Its `metadata` is not migrated.

    Raises:
        ValueError: The header is damaged, or has a newer format.
    """
    return _parse_header(path, read_state_entries(path))[0]


def read_state_entries(path: Path) -> dict[str, str]:
    """Return the safetensors metadata of a state file, even a truncated one, and `{}` for any other file."""
    with path.open("rb") as file:
        prefix = file.read(9)
        length = int.from_bytes(prefix[:8], "little")
        if prefix[8:] != b"{" or not 0 < length <= MAX_HEADER_BYTES:
            return {}
        try:
            entries = json.loads(b"{" + file.read(length - 1))["__metadata__"]
        except KeyError, RecursionError, ValueError:
            return {}
    is_text = isinstance(entries, dict) and all(isinstance(value, str) for value in entries.values())
    return entries if is_text and {"format", "facts", "checksum"} <= entries.keys() else {}


def _parse_header(path: Path, entries: dict[str, str]) -> tuple[RunState, int]:
    if not entries:
        raise ValueError(f"{path} is cut short or damaged.")
    version, text = entries["format"], entries["facts"]
    expected_checksum = None if version in ("1", "2") else _compute_checksum({}, f"{version}{text}")
    if entries.get("header_checksum") != expected_checksum:
        raise ValueError(f"{path} is damaged: it has format {version:.20}, and its header's checksum does not match.")
    if int(version) > FORMAT:
        raise NewerFormatError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade hf-dihcl.")
    try:
        header = json.loads(text)
        state = RunState(**decode(HEADER_KEYS, {}, header))
        state.fingerprints = {
            name: Fingerprint(**decode(FINGERPRINT_KEYS, {}, value)) for name, value in header["data"].items()
        }
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its header cannot be parsed.") from error
    if "run_id" not in header:
        # Formats 1 and 2 have no run ID. These values are equal in all checkpoints of a run.
        identity = json.dumps([state.trainer, header["data"], state.metadata.get("seed")], sort_keys=True)
        state.run_id = hashlib.sha256(identity.encode()).hexdigest()[:32]
    return state, int(version)


def _compute_checksum(arrays: Arrays, text: str) -> str:
    value = zlib.crc32(text.encode(errors="replace"))
    for key in sorted(arrays):
        value = zlib.crc32(f"{key}{arrays[key].dtype}{arrays[key].shape}".encode(), value)
        value = zlib.crc32(arrays[key].reshape(-1).view(np.uint8).data, value)
    return f"{value:08x}"
