"""Damaged state, decision and mixture files give a `ValueError` or their original content, in bounded memory."""

import json
import random
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from hf_dihcl.checkpoint.mixture import load_mixture
from hf_dihcl.checkpoint.schema import KEY_TABLES
from hf_dihcl.checkpoint.storage import STATE_FILE, RunState, load_state, save_state
from hf_dihcl.checkpoint.table import HardnessTable, SourceRows
from hf_dihcl.data.decisions import plan_edits

STATE_PATHS = sorted((Path(__file__).parents[1] / "fixtures").glob(f"*/*/{STATE_FILE}"))
MAX_PEAK_BYTES = 20 * 2**20
JSON_VALUES = [None, True, -1, 0, 2, 10**30, 0.5, float("nan"), "", "drop", "relabel", "x" * 10_000, [], [[1]], {}]


@pytest.fixture(autouse=True)
def limit_memory():
    tracemalloc.start()
    yield
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < MAX_PEAK_BYTES


def damage_bytes(content, rng):
    start = rng.randrange(rng.choice([16, len(content) // 4, len(content)]))
    insertion = rng.choice([rng.randbytes(1), b"9", b"9" * 5000, b"[" * 200_000, b"null", b'"', b"\xff" * 8])
    return rng.choice(
        [
            content[:start],
            content[:start] + insertion + content[start:],
            content[:start] + insertion + content[start + len(insertion) :],
            content[:start] + content[start + rng.randrange(1, 40) :],
        ]
    )


def replace_json_value(value, rng):
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(JSON_VALUES)
    key, copy = rng.choice(list(value if isinstance(value, dict) else range(len(value)))), value.copy()
    copy[key] = replace_json_value(value[key], rng)
    return copy


@pytest.mark.parametrize("path", STATE_PATHS, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_damaged_state_is_refused_or_unchanged(tmp_path, path):
    content, expected, rng = path.read_bytes(), load_state(path.parent), random.Random(path.parent.name)
    header_length = int.from_bytes(content[:8], "little")
    for attempt in range(100):
        damaged = damage_bytes(content, rng)
        if attempt % 3 == 0:
            header = json.dumps(replace_json_value(json.loads(content[8 : 8 + header_length]), rng)).encode()
            damaged = len(header).to_bytes(8, "little") + header + content[8 + header_length :]
        (tmp_path / STATE_FILE).write_bytes(damaged)
        try:
            actual = load_state(tmp_path)
        except ValueError as error:
            assert STATE_FILE in str(error) and len(str(error)) < 1000
        else:
            np.testing.assert_equal(vars(actual), vars(expected))


@pytest.mark.parametrize("seed", range(10))
def test_any_declared_state_survives_saving_and_loading(tmp_path, seed):
    rng, trainer = np.random.default_rng(seed), list(KEY_TABLES)[seed % 2]
    state = RunState(trainer, seed, 1, {}, run_id="run")
    for key in (key.replace("*", "name") for key in KEY_TABLES[trainer]):
        if rng.random() < 0.5:
            values = rng.normal(size=rng.integers(0, 4, rng.integers(1, 3))) * 50
            state.arrays[key] = values.astype(rng.choice(["float16", "float64", "int64", "bool"])).T
        else:
            state.metadata[key] = [None, 2**70, -0.1, float("inf"), "caf\udce9", [1, 2]][rng.integers(6)]
    state_dict = state.decode_state_dict()
    state.encode_state_dict(state_dict)
    save_state(state, tmp_path)
    np.testing.assert_equal(load_state(tmp_path).decode_state_dict(), state_dict)


@pytest.mark.parametrize("seed", range(5))
def test_damaged_decisions_are_refused_or_stay_within_the_table(tmp_path, seed):
    columns = {"index": np.arange(4), "issue_type": np.zeros(4, np.int8), "label": np.arange(4) % 3}
    table, path, rng = HardnessTable(columns, SourceRows(), [], ""), tmp_path / "decisions.json", random.Random(seed)
    entries = [{"index": 1, "action": "drop"}, {"index": 3, "action": "relabel", "label": 2}]
    content = {"format": 1, "run_id": "run", "decisions": entries}
    for attempt in range(200):
        text = json.dumps(replace_json_value(content, rng) if attempt % 2 else content).encode()
        path.write_bytes(text if attempt % 2 else damage_bytes(text, rng))
        try:
            edits = plan_edits(table, "run", path)
        except ValueError as error:
            assert "decision" in str(error) and len(str(error)) < 1000
        else:
            assert all(0 <= index < 4 and 0 <= label < 3 for index, label in edits.new_labels.items())


def test_damaged_mixture_is_refused_or_a_dict(tmp_path):
    path, rng, content = tmp_path / "mixture.json", random.Random(0), {"format": 1, "weights": {"a": 0.5, "b": 0.5}}
    for attempt in range(400):
        text = json.dumps(replace_json_value(content, rng) if attempt % 2 else content).encode()
        path.write_bytes(text if attempt % 2 else damage_bytes(text, rng))
        with suppress(ValueError):
            assert isinstance(load_mixture(path), dict)
