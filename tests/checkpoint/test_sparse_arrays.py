import numpy as np
import pytest

from hf_dihcl.checkpoint.sparse_arrays import compress_arrays, expand_arrays


@pytest.mark.parametrize("dtype", [bool, np.int16, np.float16, np.float32, np.uint64])
@pytest.mark.parametrize("density", [0, 0.001, 0.05, 0.4, 1])
def test_arrays_are_restored_bit_for_bit(dtype, density):
    rng = np.random.default_rng(0)
    array = np.full(5000, np.nan if np.dtype(dtype).kind == "f" else 1, dtype)
    indices = rng.permutation(len(array))[: int(density * len(array))]
    array[indices] = rng.choice([-0.0, 0.0, 2, 3, 7], len(indices))
    arrays = {"vector": array, "matrix": array.reshape(-1, 2), "empty": array[:0]}
    compressed = compress_arrays(arrays)
    restored = expand_arrays(compressed)
    assert {key: (x.dtype, x.shape, x.tobytes()) for key, x in restored.items()} == {
        key: (x.dtype, x.shape, x.tobytes()) for key, x in arrays.items()
    }
    size = sum(x.nbytes for key, x in compressed.items() if key.startswith("vector"))
    assert size <= (100 if density <= 0.001 else array.nbytes)
