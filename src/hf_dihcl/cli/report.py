"""The `hf-dihcl report` command, and the arguments that `clean` and `export` share with it."""

import argparse
import os
from pathlib import Path

# The imports are lazy, so that `--help` is fast and works without the `report` extra.
from hf_dihcl.checkpoint.marks import REPORT_FILE
lazy from hf_dihcl.data.export_writers import validate_output
lazy from hf_dihcl.data.source_record import load_source_record
lazy from hf_dihcl.report import build_report

SUMMARY = "Write one self-contained HTML page about a run, in which its suspect rows can be reviewed."


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that name a run and its data."""
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="An output directory or a checkpoint.")
    parser.add_argument(
        "--dataset",
        metavar="DATA",
        help="The training data: a file, a directory or a Hub dataset. Default: what `hf-dihcl train` was given.",
    )
    parser.add_argument("--split", default="train", help="The split of --dataset. Default: train.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_run_arguments(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", help=f"Default: RUN_DIR/{REPORT_FILE}.")


def validate_output_argument(args: argparse.Namespace, *other_inputs: Path | None) -> None:
    """Raise `ValueError` if `args.output` is the run's data, `args.dataset` or one of `other_inputs`."""
    record = load_source_record(args.run_dir)
    locations = [source.location for source in record.sources] if record else []
    validate_output(args.output, [args.dataset, *locations, *other_inputs])


def print_line(text: str | os.PathLike) -> None:
    """Print `text`. A path's undecodable bytes are surrogates, which a strict stdout cannot encode."""
    print(os.fspath(text).encode(errors="backslashreplace").decode())


def run_command(args: argparse.Namespace) -> None:
    """Write the report that `args` describes, and print its path."""
    if args.output:
        validate_output_argument(args)
    report = build_report(args.run_dir, args.dataset, split=args.split)
    print_line(report.save(args.output or args.run_dir / REPORT_FILE))
