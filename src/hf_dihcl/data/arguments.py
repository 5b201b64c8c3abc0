"""The flags that say which data to read, and how."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from hf_dihcl.utils.fields import declare_field


class Task(StrEnum):
    """What a model is trained to do."""

    IMAGE_CLASSIFICATION = "image-classification"
    TEXT_CLASSIFICATION = "text-classification"
    MULTI_LABEL = "multi-label-classification"
    REGRESSION = "regression"
    CAUSAL_LM = "causal-lm"
    PROMPT_COMPLETION = "prompt-completion"


LABELLED_TEXT_TASKS = (Task.TEXT_CLASSIFICATION, Task.MULTI_LABEL, Task.REGRESSION)
DEFAULT_VALIDATION_FRACTION = 0.15


@dataclass
class DataArguments:
    """The source of the data, its columns and its splits. Each field's help text describes it."""

    dataset_name: str | None = field(
        default=None,
        metadata={"help": "A Hub dataset, a file or a directory.", "aliases": ["--train_file", "--train_dir"]},
    )
    sources: list[str] = field(
        default_factory=list, metadata={"help": "Several datasets to mix, each as NAME=DATA, or named by its file."}
    )
    validation_file: str | None = field(
        default=None, metadata={"help": "A file or directory to evaluate on.", "aliases": ["--validation_dir"]}
    )
    dataset_config_name: str | None = declare_field(None, "The Hub dataset's configuration.")
    dataset_revision: str | None = declare_field(None, "The Hub dataset's branch or commit.")
    sheet_name: str | None = declare_field(None, "The workbook's sheet. Required if several hold a table.")
    task: str | None = declare_field(None, f"One of {', '.join(Task)}. Unset: from the data.")

    text_column_name: str | None = declare_field(None, "The column of texts. Unset: by its name.")
    text_pair_column_name: str | None = declare_field(None, "The second text of a pair. Unset: by its name.")
    label_column_name: str | None = declare_field(None, "The column of labels. Unset: by its name.")
    image_column_name: str | None = declare_field(None, "The column of images. Unset: by its name or type.")
    prompt_column_name: str | None = declare_field(None, "The column of prompts. Unset: by its name.")
    completion_column_name: str | None = declare_field(None, "The column of completions. Unset: by its name.")
    keep_label_case: bool = declare_field(False, "Labels that differ only in case are different classes.")

    train_splits: list[str] = field(default_factory=lambda: ["train"], metadata={"help": "The splits to train on."})
    train_val_split: float | None = declare_field(
        None,
        f"The fraction of rows to hold out, or 0 for none. Unset: {DEFAULT_VALIDATION_FRACTION} where one is needed.",
    )
    max_train_samples: int | None = declare_field(None, "Train on at most this many rows.")
    max_eval_samples: int | None = declare_field(None, "Evaluate on at most this many rows.")

    def get_named_sources(self) -> dict[str, str]:
        """Return the location of each of `sources` by its name."""
        named_sources = {}
        for source in self.sources:
            name, separator, location = source.partition("=")
            if not separator or Path(source).exists():
                name, location = Path(source).stem, source
            if not name or name in named_sources:
                raise ValueError(f"The source {source!r} has the empty or duplicate name {name!r}. Write NAME=DATA.")
            named_sources[name] = location
        return named_sources

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in Task:
            raise ValueError(f"--task must be one of {', '.join(Task)}, not {self.task!r}.")
        if not 0 <= (self.train_val_split or 0) < 1:
            raise ValueError(f"--train_val_split must be in [0, 1), not {self.train_val_split}.")
        if self.train_val_split and self.validation_file:
            raise ValueError("--train_val_split and --validation_file each give a validation split. Set only one.")
        for name in ("max_train_samples", "max_eval_samples"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"--{name} must be positive, not {value}.")
