"""The hardness table, beside each row's source and its text or path."""

import pyarrow as pa
import pyarrow.compute as pc

from hf_dihcl.checkpoint.row_digests import is_text
from hf_dihcl.data.cleaning_matching import RowMatch, StoredRows
from hf_dihcl.data.cleaning_sources import extract_columns, read_column


def build_export_table(rows: StoredRows, match: RowMatch | None) -> pa.Table:
    """Return the table of `rows`. With a `match`, each row's number, texts and paths follow its scores."""
    if match is None:
        return rows.table.to_arrow()
    rows.mark_duplicates(match)
    table, dataset = rows.table.to_arrow(), extract_columns(match.data.rows)
    positions = pa.array(match.positions, mask=match.positions < 0)
    if match.data.source is not None:
        table = table.append_column("row_number", pa.array(match.data.row_numbers).take(positions))
    for field in [] if dataset is None else dataset.data.schema:
        has_path = pa.types.is_struct(field.type) and "path" in field.type.names
        if has_path or is_text(field.type):
            name, column = field.name, read_column(dataset, field.name)
            if has_path:
                name, column = f"{name}_path", pc.struct_field(column, "path")
            while not name or name in table.column_names:
                name = f"source_{name}"
            table = table.append_column(name, column.cast(pa.large_string()).take(positions))
    return table
