"""Decide whether an output directory holds the same run, which then resumes, or another, which is left alone."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from hf_dihcl.checkpoint.directory import list_checkpoints
from hf_dihcl.checkpoint.durability import replace_durably
from hf_dihcl.data.source_record import SourceRecord, load_source_record

SETTINGS_FILE = "_dihcl_settings.json"
FORMAT = 1
# Flags with these prefixes do not change the weights that a run ends with. The data is compared by content instead.
INCIDENTAL_PREFIXES = (
    *(
        "dataset_name",
        "sources",
        "validation_file",
        "output_dir",
        "resume_from",
        "push_",
        "hub_",
        "report_to",
        "run_name",
    ),
    *("log_", "logging_", "disable_tqdm", "save_", "dataloader_", "per_device_eval", "local_rank", "do_", "max_eval"),
)


def compute_setting_digests(flags: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each flag that shapes a run. Digests keep the user's values out of the file."""
    names = [name for name in flags if not name.startswith(INCIDENTAL_PREFIXES)]
    return {name: xxhash.xxh3_64_hexdigest(ascii(flags[name]).encode()) for name in names}


def has_run_to_resume(directory: Path, digests: Mapping[str, str], record: SourceRecord) -> bool:
    """Return whether `directory` has a checkpoint of the run with these settings and rows.

    Raises:
        ValueError: It holds a model or checkpoint of another run.
    """
    has_checkpoint, path = bool(list_checkpoints(directory)), directory / SETTINGS_FILE
    if not has_checkpoint and not (directory / "config.json").exists():
        return False
    stored, stored_record = json.loads(path.read_bytes()) if path.exists() else {}, load_source_record(directory)
    if stored.get("format") != FORMAT or stored_record is None:
        difference = "another program or release"
    elif names := [name for name, digest in digests.items() if stored["digests"].get(name, digest) != digest]:
        difference = f"another value of --{', --'.join(names)}"
    elif _remove_locations(stored_record) != _remove_locations(record):
        difference = "other data"
    else:
        return has_checkpoint
    raise ValueError(f"{directory} holds a run with {difference}. Choose a new --output_dir, or delete this one.")


def save_setting_digests(directory: Path, digests: Mapping[str, str]) -> None:
    """Write `digests` atomically to `directory`, which is created if it is missing."""
    directory.mkdir(parents=True, exist_ok=True)
    partial_path = directory / f"{SETTINGS_FILE}.partial"
    partial_path.write_text(json.dumps({"format": FORMAT, "digests": digests}), encoding="ascii")
    replace_durably(partial_path, directory / SETTINGS_FILE)


def _remove_locations(record: SourceRecord) -> SourceRecord:
    return replace(record, sources=[replace(source, location="") for source in record.sources])
