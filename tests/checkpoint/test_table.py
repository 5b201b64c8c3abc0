import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset
from safetensors.numpy import load_file
from xxhash import xxh3_64_intdigest

from hf_dihcl.checkpoint.row_digests import RowDigests
from hf_dihcl.checkpoint.storage import STATE_FILE, RunState, load_state, save_state
from hf_dihcl.checkpoint.table import SourceRows, load_hardness_table
from hf_dihcl.scores.hardness import HardnessSettings
from hf_dihcl.scores.measurements import MEASUREMENT_COUNT
from hf_dihcl.scores.run_scores import RunScores

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    "row_ids",
    [
        pa.array([7, -1, 2**62]),
        pa.array(["skipped", "é", "", "b\0c"])[1:],
        pa.array([""]),
        pa.array([], pa.string()),
        pa.array([], pa.int64()),
    ],
)
def test_row_ids_are_stored_and_follow_the_index(tmp_path, row_ids):
    state, scores = RunState("DIHCLTrainer", 1, 1, {}), RunScores(len(row_ids), HardnessSettings())
    state.encode_state_dict({"scores": scores.state_dict(), "source": SourceRows(row_ids=row_ids).state_dict()})
    save_state(state, tmp_path)
    table = load_hardness_table(tmp_path)
    assert table.column_names[:2] == ["index", "row_id"]
    assert table.data["row_id"].combine_chunks().equals(row_ids)


@pytest.mark.parametrize("name", ["format-1/checkpoint-13", "format-2/checkpoint-13", "format-3/checkpoint-23"])
def test_older_formats_keep_their_scores_and_gain_every_field(name):
    stored, scores = load_file(FIXTURES / name / STATE_FILE), load_state(FIXTURES / name).decode_state_dict()["scores"]
    expected_fields = RunScores(0, HardnessSettings()).tracker.state_dict().keys()
    assert scores["tracker"].keys() == expected_fields
    assert scores["pending"]["table"].shape == (len(stored["visited.ids"]), MEASUREMENT_COUNT)
    for key, field in {"dih": "dih", "flips": "flips", "suspicion": "mean_label_error"}.items():
        np.testing.assert_array_equal(scores["tracker"][field], stored[f"tracker.{key}"])
    assert np.isnan(scores["tracker"]["confidence"]).all()
    assert "row_id" not in load_hardness_table(FIXTURES / name).column_names


@pytest.mark.parametrize("rows", [[[1, 0], [0, 0]], [[7], [], [7, 0, 2]]], ids=["equal lengths", "unequal lengths"])
def test_row_digest_is_the_hash_of_the_rows_64_bit_integers(rows):
    digests = RowDigests.from_dataset(Dataset.from_dict({"input_ids": rows}))
    assert digests.values[0].tolist() == [xxh3_64_intdigest(struct.pack(f"<{len(row)}q", *row)) for row in rows]
