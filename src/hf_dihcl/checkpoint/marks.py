"""Mark reports and score tables with their run, and recognise private files by their content."""

import re
from dataclasses import dataclass
from pathlib import Path

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from hf_dihcl.checkpoint.durability import replace_durably
lazy from hf_dihcl.checkpoint.storage import STATE_FILE, read_header, read_state_entries

# Trainer excludes names that start with an underscore from its uploads.
REPORT_FILE = "_dihcl_report.html"
TABLE_FILE = "hardness_table.parquet"
# Every report has this in its first `PREFIX_BYTES`.
REPORT_MARK = '<meta name="generator" content="hf-dihcl report">'
PREFIX_BYTES = 8192
TABLE_RUN_KEY = b"hf-dihcl-run"
# Any table with these columns holds scores, whoever exported it.
SCORE_COLUMNS = (b"dih", b"label_issue_score")


@dataclass(frozen=True)
class PrivateFile:
    """A state file, score table or report. `run_id` is None if the file does not name its run."""

    run_id: str | None


def build_report_mark(run_id: str) -> str:
    """Return the HTML that identifies a page as a report on the run `run_id`."""
    return f'{REPORT_MARK}<meta name="hf-dihcl-run" content="{re.sub(r"\W", "", run_id)}">'


def save_marked_table(table: pa.Table, path: Path, run_id: str) -> None:
    """Write `table` atomically, as a Parquet file that names the run `run_id`."""
    partial_path = path.with_name(f"_{path.name}.partial")
    metadata = {**(table.schema.metadata or {}), TABLE_RUN_KEY: run_id}
    try:
        pq.write_table(table.replace_schema_metadata(metadata), partial_path)
        replace_durably(partial_path, path)
    finally:
        partial_path.unlink(missing_ok=True)


def identify_private_file(path: Path) -> PrivateFile | None:
    """Return None unless the file at `path` holds scores or a report."""
    with path.open("rb") as file:
        prefix = file.read(PREFIX_BYTES)
    if path.name.startswith(STATE_FILE) or read_state_entries(path):
        try:
            return PrivateFile(read_header(path).run_id)
        except ValueError:
            return PrivateFile(None)
    if REPORT_MARK.encode() in prefix:
        match = re.search(rb'<meta name="hf-dihcl-run" content="(\w+)">', prefix)
        return PrivateFile(match[1].decode() if match else None)
    if prefix.startswith(b"PAR1") and (table_file := _identify_parquet_file(path)):
        return table_file
    # The column names are in the schema of an Arrow file, and in the first line of a CSV or JSON Lines file.
    header = prefix if prefix.startswith((b"ARROW1", b"\xff\xff\xff\xff")) else prefix.partition(b"\n")[0]
    has_scores = all(re.search(rb'(?:^|[\0\t",;])%b(?:$|[\0\t\r",;])' % name, header) for name in SCORE_COLUMNS)
    return PrivateFile(None) if has_scores or path.name == TABLE_FILE else None


def _identify_parquet_file(path: Path) -> PrivateFile | None:
    try:
        with path.open("rb") as file:
            schema = pq.read_schema(file)
    except pa.ArrowException, OSError:
        return None
    if run_id := (schema.metadata or {}).get(TABLE_RUN_KEY):
        return PrivateFile(run_id.decode())
    return PrivateFile(None) if all(name.decode() in schema.names for name in SCORE_COLUMNS) else None
