"""The record, in a run's directory, of where each training row came from."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from hf_dihcl.checkpoint.durability import replace_durably

# The record holds the user's paths. Trainer excludes names that start with an underscore from its uploads.
SOURCE_RECORD_FILE = "_dihcl_sources.json"
FORMAT = 1


@dataclass(frozen=True)
class Source:
    """A file, directory or dataset split that training rows came from.

    Attributes:
        kind: `table` for a file that `read_table` reads, `images` for a directory that `list_images` lists, or
            `dataset` for a split that `load_dataset(location, config_name, split=split, revision=revision)` loads.
        location: An absolute path, or a Hub name.
        digest: `compute_file_digest` of a table, `compute_images_digest` of all images of a directory, or the
            fingerprint of a dataset.
        sheet: The sheet of a workbook.
    """

    kind: str
    location: str
    digest: str
    sheet: str | None = None
    split: str | None = None
    config_name: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class SourceRecord:
    """What a run trained on. The last four attributes have one item for each index of its `train_dataset`.

    Attributes:
        task: `image-classification`, `text-classification`, `multi-label-classification`, `regression`, `causal-lm`
            or `prompt-completion`.
        columns: The name in the source, as written, of each role that the task has: `text`, `text_pair`, `label`,
            `image`, `prompt` and `completion`. Empty for a directory of images.
        class_names: The classes, in order of ID. A label as written may differ in spacing, case and Unicode form.
        sources: Usually one. Several if the run trained on several splits.
        source_indices: The row's index into `sources`.
        row_numbers: The row's number, from 1: among `Table.row_numbers`, or its position in a dataset or in the result
            of `list_images`. In `causal-lm` a training row is a block of tokens, and this is the row where it starts.
        end_row_numbers: In `causal-lm`, the row where the block ends. Otherwise None.
        image_paths: For a directory of images, the path relative to `Source.location`. Otherwise None.
    """

    task: str
    columns: dict[str, str]
    class_names: list[str]
    sources: list[Source]
    source_indices: list[int]
    row_numbers: list[int]
    end_row_numbers: list[int] | None = None
    image_paths: list[str] | None = None


def compute_file_digest(path: str | os.PathLike) -> str:
    """Return a digest of the file's bytes."""
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def compute_images_digest(directory: str | os.PathLike, image_paths: Iterable[str]) -> str:
    """Return a digest of the relative paths and the sizes in bytes of images. It survives a copy of `directory`."""
    digest = xxhash.xxh3_128()
    for path in image_paths:
        size = os.path.getsize(full_path) if os.path.exists(full_path := os.path.join(directory, path)) else 0
        digest.update(os.fsencode(f"{path}\0{size}\0"))
    return digest.hexdigest()


def save_source_record(record: SourceRecord, run_directory: str | os.PathLike) -> None:
    """Write `record` atomically to `run_directory`, which is created if it is missing."""
    Path(run_directory).mkdir(parents=True, exist_ok=True)
    partial_path = Path(run_directory, f"{SOURCE_RECORD_FILE}.partial")
    partial_path.write_text(json.dumps({"format": FORMAT, **vars(record)}, default=vars), encoding="ascii")
    replace_durably(partial_path, Path(run_directory, SOURCE_RECORD_FILE))


def load_source_record(run_directory: str | os.PathLike) -> SourceRecord | None:
    """Read the record of an output directory or of one of its checkpoints, or return None if there is none.

    Raises:
        ValueError: The record is damaged, or has a newer format.
    """
    directory = Path(run_directory).absolute()
    path = (directory.parent if directory.name.startswith("checkpoint-") else directory) / SOURCE_RECORD_FILE
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
        if (format_version := content.pop("format")) <= FORMAT:
            return SourceRecord(**content | {"sources": [Source(**source) for source in content["sources"]]})
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    raise ValueError(f"{path} has format {format_version}, but this release reads up to {FORMAT}. Upgrade hf-dihcl.")
