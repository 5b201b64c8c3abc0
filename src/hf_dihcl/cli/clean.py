"""The `hf-dihcl clean` command."""

import argparse
from pathlib import Path

from hf_dihcl.cli.report import add_run_arguments, print_line, validate_output_argument
lazy from hf_dihcl.data.cleaning import Corrections
lazy from hf_dihcl.data.cleaning_files import choose_file_writer
lazy from hf_dihcl.data.cleaning_matching import StoredRows
lazy from hf_dihcl.data.decisions import plan_edits
lazy from hf_dihcl.data.export_writers import write_private_file

SUMMARY = "Write your data again, in its own format, without the rows whose label is probably wrong."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_run_arguments(parser)
    parser.add_argument(
        "--output", type=Path, metavar="FILE", required=True, help="For images, a list of paths: .txt or .csv."
    )
    parser.add_argument(
        "--decisions", type=Path, metavar="FILE", help="Downloaded from the report. They override the flags."
    )


def run_command(args: argparse.Namespace) -> None:
    """Write the corrected data, and print what changed."""
    validate_output_argument(args, args.decisions)
    rows = StoredRows.load(args.run_dir)
    edits = plan_edits(rows.table, rows.run_id, args.decisions)
    match = rows.locate_rows(args.dataset, args.split)
    corrections = Corrections.from_edits(edits, rows, match)
    write_private_file(choose_file_writer(match.data, corrections, args.output), args.output, args.run_dir)
    if rows.table.abstention_reason:
        print(f"No row is flagged, because {rows.table.abstention_reason}.")
    row_count, kept_count = len(match.data.rows), len(corrections.kept_positions)
    print(f"Of {row_count:,} rows, removed {row_count - kept_count:,} and relabelled {len(edits.new_labels):,}.")
    if unchecked_count := row_count - len(set(match.positions[rows.table.columns["visits"] > 0].tolist())):
        print(f"The run never trained on {unchecked_count:,}, such as held-out or unlabelled rows. They are unchecked.")
    print_line(args.output)
