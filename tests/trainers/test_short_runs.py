"""A run that reaches few rows of a large dataset reads and stores only those, and can still be resumed and reviewed."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from datasets import Dataset, Image, concatenate_datasets

from hf_dihcl import clean_dataset, load_hardness_table
from hf_dihcl.checkpoint import fingerprint, row_digests
from hf_dihcl.checkpoint.row_digests import RowDigests
from hf_dihcl.checkpoint.storage import STATE_FILE, load_state
from hf_dihcl.data import decisions
from hf_dihcl.data.cleaning_matching import StoredRows
from hf_dihcl.data.cleaning_validation import validate_same_rows
from hf_dihcl.data.export import build_export_table
from hf_dihcl.report import build_report
from toys import assert_same_table, build_dataset, build_trainer, flatten_weights, train_trainer

ROW_COUNT = 4000
SHORT_RUN = {"config": {"budget": None}, "max_steps": 30, "save_strategy": "steps", "save_steps": 15}


@pytest.fixture(scope="module")
def rows():
    return build_dataset(ROW_COUNT)


@pytest.fixture(scope="module")
def trainer(rows, tmp_path_factory):
    return train_trainer(tmp_path_factory.mktemp("run"), data=rows, **SHORT_RUN)


def list_visited_indices(run_directory):
    return np.flatnonzero(load_hardness_table(run_directory)["visits"][:]).tolist()


def replace_cell(rows, name, index, value):
    columns = rows.to_dict()
    columns[name][index] = value
    return Dataset.from_dict(columns)


def build_decisions(run_directory, indices):
    run_id = load_state(run_directory).run_id
    return {
        "format": decisions.FORMAT,
        "run_id": run_id,
        "decisions": [{"index": x, "action": "drop"} for x in indices],
    }


def test_each_visited_row_is_hashed_once_and_no_other_row(rows, tmp_path, monkeypatch):
    hashed_notes, hash_cells = [], row_digests._hash_cells

    def record_cells(array):
        hashed_notes.extend(array.to_pylist() if pa.types.is_string(array.type) else [])
        return hash_cells(array)

    monkeypatch.setattr(row_digests, "_hash_cells", record_cells)
    monkeypatch.setattr(fingerprint, "compute_column_digests", lambda _: pytest.fail("Every row was hashed."))
    trainer = train_trainer(tmp_path, data=rows, **SHORT_RUN)
    assert sorted(hashed_notes) == sorted({f"row {index}" for index in sum(trainer.model.batch_indices, [])})


def test_list_is_hashed_as_it_is_visited_and_verified_on_resuming(rows, tmp_path):
    data = rows.to_list()
    trainer = train_trainer(tmp_path, data=data, **SHORT_RUN)
    statuses = load_state(tmp_path).decode_state_dict()["row_checksums"]["statuses"]
    assert np.flatnonzero(statuses).tolist() == list_visited_indices(tmp_path)
    resumed = build_trainer(tmp_path / "resumed", data=data, **SHORT_RUN)
    resumed.train(str(tmp_path / "checkpoint-15"))
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(trainer.model))
    index = max(set(list_visited_indices(tmp_path)) - set(fingerprint.get_sample_indices(ROW_COUNT)))
    data[index] = data[index] | {"x": [0.0] * 5}
    with pytest.raises(ValueError, match=f"Row {index} of train_dataset differs"):
        build_trainer(tmp_path / "longer", data=data, max_steps=ROW_COUNT).train(str(tmp_path / "checkpoint-30"))


def test_state_grows_with_the_dataset_only_by_its_order(tmp_path):
    sizes = []
    for row_count in (20_000, 40_000):
        train_trainer(tmp_path, data=build_dataset(row_count), **SHORT_RUN)
        sizes.append((tmp_path / STATE_FILE).stat().st_size)
    assert (sizes[1] - sizes[0]) / 20_000 == pytest.approx(8 + 8 / 4, abs=0.5)  # an index a row, an offset a batch


def test_stored_table_is_the_trainers(trainer):
    assert_same_table(load_hardness_table(trainer.args.output_dir), trainer.hardness_table())
    assert set(list_visited_indices(trainer.args.output_dir)) == set(sum(trainer.model.batch_indices, []))


def test_resume_is_exact_and_ignores_a_change_to_an_unvisited_row(trainer, rows, tmp_path):
    index = next(index for index in range(1, 30) if index not in list_visited_indices(trainer.args.output_dir))
    resumed = build_trainer(tmp_path, data=replace_cell(rows, "note", index, "edited"), **SHORT_RUN)
    resumed.train(f"{trainer.args.output_dir}/checkpoint-15")
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(trainer.model))
    assert_same_table(resumed.hardness_table(), trainer.hardness_table())


@pytest.mark.parametrize(("name", "value"), [("note", "edited"), ("labels", 7), ("x", [0.0] * 5)])
def test_resume_refuses_a_change_to_a_visited_row(trainer, rows, tmp_path, name, value):
    checkpoint = f"{trainer.args.output_dir}/checkpoint-15"
    index = max(set(list_visited_indices(checkpoint)) - set(fingerprint.get_sample_indices(ROW_COUNT)))
    with pytest.raises(ValueError, match=f"Row {index} of train_dataset differs"):
        build_trainer(tmp_path, data=replace_cell(rows, name, index, value), **SHORT_RUN).train(checkpoint)


def test_every_row_is_hashed_once_the_run_has_reached_half_of_them(rows, tmp_path):
    train_trainer(
        tmp_path, data=rows, **SHORT_RUN | {"max_steps": 20, "save_steps": 19}, per_device_train_batch_size=100
    )
    early, late = (StoredRows.load(tmp_path / f"checkpoint-{step}") for step in (19, 20))
    assert not early.fingerprint.column_digests and early.table.source.row_digests.values.shape[1] <= 1900
    assert set(late.fingerprint.column_digests) == set(rows.column_names)
    assert late.table.source.row_digests.values.shape[1] == ROW_COUNT


@pytest.mark.parametrize("arrange", [lambda rows: rows, lambda rows: rows.shuffle(0).remove_columns("x")])
def test_visited_rows_are_found_in_the_users_data(trainer, rows, arrange):
    run_directory, data = trainer.args.output_dir, arrange(rows)
    visited_indices = list_visited_indices(run_directory)
    cleaned = clean_dataset(data, run_directory, build_decisions(run_directory, visited_indices[:3]))
    assert set(data["note"]) - set(cleaned["note"]) == {f"row {index}" for index in visited_indices[:3]}
    stored = StoredRows.load(run_directory)
    notes = build_export_table(stored, stored.locate_rows(data))["note"].to_pylist()
    known_indices = range(ROW_COUNT) if data is rows else visited_indices
    assert notes == [f"row {index}" if index in known_indices else None for index in range(ROW_COUNT)]
    assert f"row {visited_indices[0]}" in build_report(run_directory, data).html


def test_decision_on_an_unvisited_row_needs_the_original_order(trainer, rows):
    run_directory = trainer.args.output_dir
    index = max(set(range(ROW_COUNT)) - set(list_visited_indices(run_directory)))
    assert f"row {index}" not in clean_dataset(rows, run_directory, build_decisions(run_directory, [index]))["note"][:]
    with pytest.raises(ValueError, match=f"index {index}, which the run never visited"):
        clean_dataset(rows.shuffle(0), run_directory, build_decisions(run_directory, [index]))


def test_cleaning_by_position_refuses_another_label_in_a_visited_row(trainer, rows):
    index = max(set(list_visited_indices(trainer.args.output_dir)) - set(fingerprint.get_sample_indices(ROW_COUNT)))
    data = replace_cell(rows.select_columns("labels"), "labels", index, (rows[index]["labels"] + 1) % 3)
    with pytest.raises(ValueError, match=f"Row {index} of `dataset` differs"):
        clean_dataset(data, trainer.args.output_dir)


def test_renamed_column_is_found_without_hashing_every_row(rows, monkeypatch):
    monkeypatch.setattr(fingerprint, "compute_column_digests", lambda _: pytest.fail("Every row was hashed."))
    expected = fingerprint.compute_fingerprint(rows).remove_column_digests()
    validate_same_rows(rows.select_columns("x").rename_column("x", "features"), expected, None, has_labels=False)
    with pytest.raises(ValueError, match="None of the columns"):
        validate_same_rows(rows.shuffle(0).select_columns("x").rename_column("x", "features"), expected, None, False)


def test_table_has_the_duplicates_among_visited_rows_and_the_export_has_all(tmp_path):
    data = concatenate_datasets([build_dataset(600)] * 2)
    table = train_trainer(tmp_path, data=data, **SHORT_RUN, per_device_train_batch_size=16).hardness_table()
    twins, is_visited = np.roll(np.arange(1200), 600), np.array(table["visits"][:]) > 0
    expected = np.where(is_visited & is_visited[twins], twins, -1)
    assert table["duplicate_of"][:] == expected.tolist() and expected.max() > 0
    assert not any(table["has_label_conflict"])
    stored = StoredRows.load(tmp_path)
    assert build_export_table(stored, stored.locate_rows(data))["duplicate_of"].to_pylist() == twins.tolist()


@pytest.mark.parametrize("seed", range(5))
def test_digests_of_some_rows_equal_those_of_a_flat_copy(seed):
    rng = np.random.default_rng(seed)
    parts = [{"ids": [rng.integers(9, size=size).tolist() for size in rng.integers(1, 5, 20)]} for _ in range(6)]
    data = concatenate_datasets(list(map(Dataset.from_dict, parts))).select(rng.integers(120, size=90))
    expected = RowDigests.from_dataset(Dataset.from_dict(data.to_dict())).values
    first, second = (np.unique(rng.integers(90, size=20)) for _ in range(2))
    digests = RowDigests.from_dataset(data, first).add_rows(data, second)
    assert digests.indices.tolist() == sorted({*first, *second})
    np.testing.assert_array_equal(digests.values, expected[:, digests.indices])
    np.testing.assert_array_equal(RowDigests.from_dataset(data).values, expected)


def test_image_files_may_move_to_another_directory():
    def build_images(paths):
        return Dataset.from_dict({"image": paths}).cast_column("image", Image())

    digests = RowDigests.from_dataset(build_images(["/a/0.png", "/a/1.png", "/a/2.png"]), np.array([0, 2]))
    assert digests.find_changed_row(build_images(["/b/0.png", "/b/1.png", "/b/2.png"])) is None
    assert digests.find_changed_row(build_images(["/a/0.png", "/a/1.png", "/a/3.png"])) == 2


def test_checkpoint_of_format_7_loads_and_resumes(tmp_path):
    checkpoint = Path(__file__).parents[1] / "fixtures" / "format-7" / "short-checkpoint-6"
    resumed, uninterrupted = (
        build_trainer(tmp_path, {"budget": 1}, data=build_dataset(1100), max_steps=9) for _ in "ab"
    )
    resumed.train(str(checkpoint))
    uninterrupted.train()
    assert list_visited_indices(checkpoint) == sorted(sum(uninterrupted.model.batch_indices[:6], []))
    assert resumed.model.batch_indices == uninterrupted.model.batch_indices[6:]
    assert resumed.hardness_table()["dih"][:] == pytest.approx(
        uninterrupted.hardness_table()["dih"][:], 1e-3, nan_ok=True
    )
