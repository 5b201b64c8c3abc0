"""Compress arrays that mostly repeat one value, such as the scores of a short run on a large dataset."""

import numpy as np

from hf_dihcl.checkpoint.schema import Arrays

MIN_SPARSE_LENGTH = 1024
SAMPLE_SIZE = 63


def compress_arrays(arrays: Arrays) -> Arrays:
    """Split a vector `key` into `key:length`, `key:fill`, `key:indices` and `key:values`, if that halves its size."""
    compressed: Arrays = {}
    for key, array in arrays.items():
        parts = _split_array(array) if array.ndim == 1 and len(array) >= MIN_SPARSE_LENGTH else None
        compressed |= {f"{key}:{name}": part for name, part in parts.items()} if parts else {key: array}
    return compressed


def expand_arrays(arrays: Arrays) -> Arrays:
    """Invert `compress_arrays`, bit for bit."""
    expanded = dict(arrays)
    for key in [key.removesuffix(":fill") for key in arrays if key.endswith(":fill")]:
        expanded[key] = expanded.pop(f"{key}:fill").repeat(expanded.pop(f"{key}:length").item())
        expanded[key][expanded.pop(f"{key}:indices")] = expanded.pop(f"{key}:values")
    return expanded


def _split_array(array: np.ndarray) -> Arrays | None:
    bits = array.view(f"u{array.itemsize}")  # NaN equals itself here
    sample = np.sort(bits[:: len(bits) // SAMPLE_SIZE])
    fill = sample[len(sample) // 2 :][:1]
    if 2 * np.count_nonzero(sample == fill) <= len(sample):
        return None
    is_exception = bits != fill
    if 2 * np.count_nonzero(is_exception) * (8 + array.itemsize) > array.nbytes:
        return None
    indices = np.flatnonzero(is_exception)
    return {
        "length": np.array([len(array)]),
        "fill": fill.view(array.dtype),
        "indices": indices,
        "values": array[indices],
    }
