"""Hash every value of an Arrow dataset, independently of its chunks, indices mapping and file location."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

BATCH_BYTES = 2**24
# Up to this size, a table with an indices mapping is copied to memory, where gathering its rows is much faster.
MAX_COPIED_BYTES = 2**28


def compute_column_digests(dataset: Any) -> dict[str, str]:
    """Return a digest of each stored column of a `datasets.Dataset`. Its transform is not applied."""
    hashers = {name: _ColumnHasher() for name in dataset.column_names}
    for batch in _iterate_batches(dataset):
        for name, hasher in hashers.items():
            column = batch[name]
            hasher.update(column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    return {name: hasher.get_digest() for name, hasher in hashers.items()}


def _iterate_batches(dataset: Any) -> Iterator[pa.Table]:
    table = dataset.data.table
    batch_size = max(BATCH_BYTES * len(table) // max(table.nbytes, 1), 1)
    mapping = getattr(dataset, "_indices", None)
    if mapping is None or table.nbytes > MAX_COPIED_BYTES:
        yield from dataset.with_format("arrow").iter(min(batch_size, 2**16))
        return
    table, indices = table.combine_chunks(), mapping.column(0)
    for start in range(0, len(indices), batch_size):
        yield table.take(indices.slice(start, batch_size))


class _ColumnHasher:
    """Keeps one hash for the nulls, lengths and values of each nesting level, so batch boundaries have no effect."""

    def __init__(self) -> None:
        self._hashes: defaultdict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        self._value_counts: Counter[str] = Counter()

    def get_digest(self) -> str:
        digests = sorted((path, each.hexdigest()) for path, each in self._hashes.items())
        return xxhash.xxh3_64_hexdigest(repr(digests).encode())

    def update(self, array: pa.Array, path: str = "") -> None:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if isinstance(array, pa.DictionaryArray):
            array = array.dictionary_decode()
        if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
            array = array.cast(pa.large_binary())
        offset = self._value_counts[path]
        self._value_counts[path] += len(array)
        if array.null_count:
            self._add(f"{path}:nulls", np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False)) + offset)
            array = array.drop_null()
        if len(array):
            self._update_values(array, path)

    def _update_values(self, array: pa.Array, path: str) -> None:
        if isinstance(array, pa.StructArray):
            fields = dict(zip(array.type.names, array.flatten(), strict=True))
            if fields.keys() == {"bytes", "path"} and pa.types.is_string(fields["path"].type):
                # An image or audio file is identified by its bytes, or else by its name without the directory.
                file_names = pc.replace_substring_regex(fields["path"], r"^.*[/\\]", "")
                fields["path"] = pc.if_else(fields["bytes"].is_null(), file_names, None)
            for name, values in fields.items():
                self.update(values, f"{path}/{name}")
        elif type(array) in (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray):
            self._add(f"{path}:lengths", pc.list_value_length(array).to_numpy().astype(np.int64))
            self.update(array.flatten(), f"{path}/item")
        elif array.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            array = array.cast(pa.large_binary())
            _, offset_buffer, content = array.buffers()
            offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, 8 * array.offset)
            self._add(f"{path}:lengths", np.diff(offsets))
            self._add(path, memoryview(content or b"")[offsets[0] : offsets[-1]])
        elif isinstance(array, pa.IntegerArray | pa.BooleanArray | pa.FloatingPointArray):
            dtype = np.float64 if isinstance(array, pa.FloatingPointArray) else np.int64
            self._add(path, array.to_numpy(zero_copy_only=False).astype(dtype, copy=False))
        else:
            self._add(path, "".join(f"{value!r}\n" for value in array.to_pylist()).encode())

    def _add(self, path: str, content: Any) -> None:
        self._hashes[path].update(content)
