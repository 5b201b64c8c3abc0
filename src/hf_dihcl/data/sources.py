"""Open a file, a directory or a Hub dataset as named splits with columns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

lazy import datasets
lazy import pyarrow.parquet as pq

from hf_dihcl.data.arguments import DataArguments
from hf_dihcl.data.images import list_images
from hf_dihcl.data.source_record import Source, compute_file_digest, compute_images_digest
from hf_dihcl.data.tables import READERS, read_table

SPLIT_BY_NAME = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
METADATA_PATTERNS = ("metadata.csv", "metadata.jsonl", "*/metadata.csv", "*/metadata.jsonl")


class DatasetImage(NamedTuple):
    """An image that stays in its dataset, which has no other column, until it is needed."""

    dataset: Any
    position: int

    def read(self) -> bytes | str:
        """Return the image's encoded bytes or its path."""
        cell = self.dataset.data.column(0)[self.position].as_py() or {}
        return cell.get("bytes") or cell.get("path") or b""


@dataclass
class RawSplit:
    """The rows of one source.

    Attributes:
        source: Where they come from.
        column_names: The names as written.
        row_numbers: The number of each row in its source.
        get_column: Returns a column's cells. An image is a path or a `DatasetImage`.
        image_columns: The columns that hold images.
        class_names: The declared classes of each column that holds class IDs, or lists of them.
        image_paths: In a directory of images, their relative paths.
        is_plain_text: Whether the rows are the lines of one text, instead of separate documents.
    """

    source: Source
    column_names: list[str]
    row_numbers: Sequence[int]
    get_column: Callable[[str], list[Any]]
    image_columns: list[str] = field(default_factory=list)
    class_names: dict[str, list[str]] = field(default_factory=dict)
    image_paths: list[str] | None = None
    is_plain_text: bool = False


def open_splits(args: DataArguments) -> dict[str, RawSplit]:
    """Open `args.dataset_name`, and `args.validation_file` as the split `validation`.

    Raises:
        FileNotFoundError: The data does not exist.
        ValueError: It cannot be read.
    """
    if not args.dataset_name:
        raise ValueError("No data was specified. Set --dataset_name, --train_file or --train_dir.")
    splits = _open_location(args.dataset_name, args)
    if args.validation_file:
        validation_splits = _open_location(args.validation_file, args)
        if len(validation_splits) > 1:
            raise ValueError(f"--validation_file {args.validation_file} has the splits {list(validation_splits)}.")
        splits = {name: split for name, split in splits.items() if SPLIT_BY_NAME.get(name) != "validation"}
        [splits["validation"]] = validation_splits.values()
    return splits


def _open_location(location: str, args: DataArguments) -> dict[str, RawSplit]:
    path = Path(location).expanduser().resolve()
    if path.is_file():
        return {"train": _open_file(path, args)}
    if path.is_dir():
        return _open_directory(path, args) or _open_dataset(str(path), args)
    if path.suffix.lower() in READERS or location.startswith((".", "/", "~")) or location.count("/") > 1:
        raise FileNotFoundError(f"{location} does not exist.")
    try:
        return _open_dataset(location, args)
    except OSError as error:
        raise FileNotFoundError(
            f"{location} is not a file or directory, and the Hub did not give it: {error}"
        ) from error


def _open_directory(directory: Path, args: DataArguments) -> dict[str, RawSplit]:
    """Return no splits for a directory that `datasets` lays out: parquet, shards, or images with a metadata file."""
    if args.dataset_config_name or any(any(directory.glob(pattern)) for pattern in METADATA_PATTERNS):
        return {}
    paths = list_images(directory)
    top_names = sorted({path.partition("/")[0] for path in paths if "/" in path})
    split_by_name = {name: split for name in top_names if (split := SPLIT_BY_NAME.get(name.lower()))}
    # `train` is a split if it has subdirectories, and is either alone or beside another split. Otherwise it is a class.
    has_nested_train = any(split_by_name.get(path.split("/")[0]) == "train" and path.count("/") > 1 for path in paths)
    if has_nested_train and len(split_by_name) >= min(len(top_names), 2):
        return {
            split: _open_images(directory / name, list_images(directory / name))
            for name, split in split_by_name.items()
        }
    if len(top_names) < 2:
        if any(directory.rglob("*.parquet")) or any(directory.rglob("*.arrow")):
            return {}
        if files := _find_split_files(directory):
            return {split: _open_file(path, args) for split, path in files.items()}
    return {"train": _open_images(directory, paths)} if paths else {}


def _find_split_files(directory: Path) -> dict[str, Path]:
    """Return the only table file as `train`, or one file for each split that is named in its stem."""
    paths = [path for path in sorted(directory.iterdir()) if path.suffix.lower() in READERS.keys() - {".md"}]
    paths = [path for path in paths if not path.name.startswith((".", "~$"))]
    splits = [
        (SPLIT_BY_NAME[word], path)
        for path in paths
        for word in re.findall("[a-z]+", path.stem.lower())
        if word in SPLIT_BY_NAME
    ]
    if len(paths) == 1:
        return {"train": paths[0]}
    if "train" in dict(splits) and len(dict(splits)) == len(splits):
        return dict(splits)
    if all(path.suffix.lower() in (".json", ".jsonl", ".txt") for path in paths):  # shards that need no type inference
        return {}
    raise ValueError(f"{directory} has the files {[path.name for path in paths[:10]]}. Name the one to train on.")


def _open_images(directory: Path, paths: list[str]) -> RawSplit:
    columns: dict[str, list[Any]] = {
        "image": [f"{directory}/{path}" for path in paths],
        "label": [path.partition("/")[0] if "/" in path else None for path in paths],
    }
    source = Source("images", str(directory), compute_images_digest(directory, paths))
    return RawSplit(source, list(columns), range(1, len(paths) + 1), columns.__getitem__, ["image"], image_paths=paths)


def _open_file(path: Path, args: DataArguments) -> RawSplit:
    if path.suffix.lower() == ".parquet":  # its metadata may declare images and classes
        digest = compute_file_digest(path)
        try:
            dataset = datasets.Dataset(pq.ParquetFile(path).read(), fingerprint=digest)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        return _wrap_dataset(dataset, Source("table", str(path), digest))
    table = read_table(path, args.sheet_name)
    source = Source("table", str(path), compute_file_digest(path), table.file_format.sheet)
    is_plain_text = table.file_format.kind == "text"
    return RawSplit(source, table.column_names, table.row_numbers, table.get_column, is_plain_text=is_plain_text)


def _open_dataset(location: str, args: DataArguments) -> dict[str, RawSplit]:
    config_name, revision = args.dataset_config_name or None, args.dataset_revision
    try:
        splits = datasets.load_dataset(location, config_name, revision=revision)
    except (datasets.exceptions.DatasetGenerationError, datasets.exceptions.ChecksumVerificationError) as error:
        raise ValueError(f"{location} cannot be loaded: {error.__cause__ or error}") from error
    return {
        str(name): _wrap_dataset(
            rows, Source("dataset", location, rows._fingerprint, None, str(name), config_name, revision)
        )
        for name, rows in splits.items()
    }


def _wrap_dataset(dataset: Any, source: Source) -> RawSplit:
    image_columns = [name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image)]
    item_features = {name: getattr(feature, "feature", feature) for name, feature in dataset.features.items()}
    class_names = {name: each.names for name, each in item_features.items() if isinstance(each, datasets.ClassLabel)}

    def get_column(name: str) -> list[Any]:
        if name in image_columns:
            images = dataset.select_columns(name)
            return [DatasetImage(images, position) for position in range(len(images))]
        return dataset.data.column(name).to_pylist()

    split = RawSplit(source, dataset.column_names, range(1, len(dataset) + 1), get_column, image_columns, class_names)
    return replace(split, is_plain_text=dataset.info.builder_name == "text")
