"""The flags that `train` and `compare` share. Nothing heavy is imported until they are parsed."""

import argparse
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

lazy from transformers import HfArgumentParser, TrainingArguments

from hf_dihcl.data.arguments import DEFAULT_VALIDATION_FRACTION, DataArguments, Task
lazy from hf_dihcl.data.loading import load_training_data
lazy from hf_dihcl.data.training_data import TrainingData
lazy from hf_dihcl.pipelines.arguments import FlagParser, ModelArguments
lazy from hf_dihcl.trainers.dihcl_config import DIHCLConfig
lazy from hf_dihcl.trainers.syllabus_config import SyllabusConfig

# The name, placeholder and help text of each flag in the short help.
COMMON_FLAGS = [
    ("--task", "TASK", f"{', '.join(Task)}. Default: from the data."),
    ("--model_name_or_path", "M", "A Hub model or a directory."),
    ("--text_column_name", "NAME", "Also label, text_pair, image, prompt and completion."),
    ("--train_val_split", "F", f"The share to hold out, or 0. Default: {DEFAULT_VALIDATION_FRACTION}."),
    ("--num_train_epochs", "N", "Like every flag of TrainingArguments."),
    ("--budget", "F", "Like every flag of DIHCLConfig."),
]


class _HelpAllAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> None:
        build_flag_parser(parser.prog, ["--help"])


def add_job_arguments(parser: argparse.ArgumentParser, output_flag_options: dict[str, Any]) -> None:
    """Add `DATA`, `--output_dir` with the given options, and the most used flags."""
    parser.usage = "%(prog)s DATA " + ("--output_dir RUN " if output_flag_options.get("required") else "") + "[flags]"
    parser.formatter_class = lambda prog: argparse.HelpFormatter(prog, max_help_position=28)
    parser.add_argument("data", metavar="DATA", help="A file, a directory of images or a Hub dataset.")
    parser.add_argument("--output_dir", "--output-dir", metavar="RUN", **output_flag_options)
    for name, metavar, help_text in COMMON_FLAGS:
        parser.add_argument(name, metavar=metavar, help=help_text)
    parser.add_argument("--help-all", action=_HelpAllAction, nargs=0, help="List every flag.")


def build_flag_parser(prog: str, flags: Sequence[str]) -> FlagParser:
    """Return the parser of every flag of a job."""
    syllabus_classes = [SyllabusConfig] * ("--sources" in flags)
    return FlagParser([DataArguments, ModelArguments, TrainingArguments, DIHCLConfig, *syllabus_classes], flags, prog)


def get_job_flags(args: argparse.Namespace) -> list[str]:
    """Return the command line with `DATA`, or several of them, as a flag.

    Raises:
        ValueError: What was taken for `DATA` is the value of a flag.
    """
    argv = list(args.argv)
    if len(sources := list(takewhile(lambda word: not word.startswith("-"), argv))) > 1:
        return ["--output_dir", args.output_dir, *argv[len(sources) :], "--sources", *sources]
    positions = [
        index
        for index, word in enumerate(argv)
        if word == args.data and not (index and argv[index - 1].startswith("--") and "=" not in argv[index - 1])
    ]
    if not positions:
        raise ValueError(f"DATA must come before the flags, but {args.data!r} follows one.")
    del argv[positions[0]]
    return ["--output_dir", args.output_dir, *argv, f"--dataset_name={args.data}"]


def read_job_data(flags: Sequence[str]) -> TrainingData:
    """Read the data that `flags` name. This precedes the import of `Trainer`, so that bad data is refused quickly."""
    parser = HfArgumentParser([DataArguments], allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--id_column", "--id-column")
    try:
        data_args, others, _ = parser.parse_args_into_dataclasses(flags, True, look_for_args_file=False)
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from error
    return load_training_data(data_args, id_column=others.id_column)
