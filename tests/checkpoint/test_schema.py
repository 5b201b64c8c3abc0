import numpy as np
import pytest

from hf_dihcl.checkpoint.schema import KEY_TABLES, decode, encode

TABLE = {"w": "bandit.weights", "n": "bandit.count", "cfg": "config", "f": "hook.features", "t.*.x": "tasks.*.values"}


def test_encode_and_decode_are_inverses():
    state_dict = {
        "bandit": {"weights": np.arange(3), "count": 2},
        "config": {"nested": [1]},
        "hook": {"features": None},
        "tasks": {"7": {"values": np.ones(2)}},
    }
    arrays, metadata = encode(TABLE, state_dict)
    assert set(arrays) == {"w", "t.7.x"}
    assert metadata == {"n": 2, "cfg": {"nested": [1]}, "f": None}
    np.testing.assert_equal(decode(TABLE, arrays, metadata), state_dict)


def test_component_that_is_none_is_omitted():
    assert encode(TABLE, {"bandit": None}) == ({}, {})


@pytest.mark.parametrize("value", [1, None, np.zeros(1)])
def test_undeclared_field_is_an_error(value):
    with pytest.raises(ValueError, match="'bandit.other' is not declared"):
        encode(TABLE, {"bandit": {"other": value}})


def test_undeclared_stored_key_is_an_error():
    with pytest.raises(ValueError, match="'other' is not declared"):
        decode(TABLE, {}, {"other": 1})


@pytest.mark.parametrize("trainer", KEY_TABLES)
def test_each_path_has_one_stored_key(trainer):
    assert len(set(KEY_TABLES[trainer].values())) == len(KEY_TABLES[trainer])
