"""The `hf-dihcl export` command."""

import argparse
from functools import partial
from pathlib import Path

from hf_dihcl.cli.report import add_run_arguments, print_line, validate_output_argument
lazy from hf_dihcl.data.cleaning_matching import StoredRows
lazy from hf_dihcl.data.export import build_export_table
lazy from hf_dihcl.data.export_writers import TABLE_WRITERS, select_by_suffix, write_private_file

SUMMARY = "Write a run's hardness table, beside each row's text or path."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_run_arguments(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", required=True, help="A .csv, .xlsx or .parquet file.")


def run_command(args: argparse.Namespace) -> None:
    """Write the table, and print its path."""
    write = select_by_suffix(TABLE_WRITERS, args.output)
    validate_output_argument(args)
    rows = StoredRows.load(args.run_dir)
    match = rows.locate_rows(args.dataset, args.split) if args.dataset or rows.record else None
    write_private_file(partial(write, build_export_table(rows, match)), args.output, args.run_dir)
    if match is None:
        print("The table has no texts or paths. To add them, pass the training data with --dataset.")
    print_line(args.output)
