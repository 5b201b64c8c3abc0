import numpy as np
import pyarrow as pa
import pytest

from hf_dihcl.checkpoint.row_id_index import RowIdIndex


@pytest.mark.parametrize("convert", [int, str])
@pytest.mark.parametrize("seed", range(5))
def test_index_agrees_with_a_dict(seed, convert):
    rng, index, expected = np.random.default_rng(seed), RowIdIndex(), {}
    for _ in range(40):
        ids = [convert(x) for x in np.unique(rng.integers(-500, 500, rng.integers(1, 40))) * 2**50]
        assert index.find_indices(pa.array(ids)).tolist() == [expected.get(each, -1) for each in ids]
        new_ids = [each for each in ids if each not in expected]
        index.add_ids(pa.array(new_ids))
        expected |= {each: len(expected) + offset for offset, each in enumerate(new_ids)}
    assert index.get_ids().to_pylist() == list(expected)
