import json

import numpy as np
import pytest
import torch

from launcher import run_processes
from toys import flatten_gradients, flatten_weights, train_trainer
from weighted_steps import WEIGHTS
from zoo import MODELS, collate_rows


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    run_processes(2, "two_processes.py", output_directory)
    return output_directory


@pytest.fixture(scope="module")
def rank_results(results_directory):
    return [json.loads((results_directory / f"rank-{rank}.json").read_text()) for rank in range(2)]


def test_weights_and_scores_are_equal_across_ranks(rank_results):
    for name, result in rank_results[0].items():
        assert result["world_size"] == 2
        np.testing.assert_equal(rank_results[1][name]["table"], result["table"])
        assert rank_results[1][name]["weights"] == result["weights"]


@pytest.mark.parametrize("name", ["stream", "sharded stream"])
def test_stream_is_thinned_and_scored_with_each_row_in_the_table_once(rank_results, name):
    result = rank_results[0][name]
    assert sorted(result["table"]["row_id"]) == sorted(f"row-{number}" for number in range(603))
    assert result["metrics"]["dihcl/visits_saved"] > 0 and result["metrics"]["dihcl/scoring_visits"] > 0


def test_stream_resumes_exactly(rank_results):
    assert rank_results[0]["resumed stream"]["weights"] == rank_results[0]["stream"]["weights"]


@pytest.mark.parametrize("name", ["even", "split", "dispatched"])
def test_two_processes_match_a_single_process(rank_results, tmp_path, name):
    single_process_trainer = train_trainer(tmp_path)
    global_batches = [
        first + second
        for first, second in zip(
            rank_results[0][name]["batch_indices"], rank_results[1][name]["batch_indices"], strict=True
        )
    ]
    assert global_batches == single_process_trainer.model.batch_indices
    assert rank_results[0][name]["weights"] == pytest.approx(
        flatten_weights(single_process_trainer.model).tolist(), abs=1e-4
    )
    assert rank_results[0][name]["table"]["dih"] == pytest.approx(
        single_process_trainer.hardness_table()["dih"][:], abs=1e-4
    )


@pytest.mark.parametrize("name", ["padded", "scored"])
def test_padding_duplicates_are_not_counted_as_visits(rank_results, name):
    trained_row_count = sum(len(batch) for rank in rank_results for batch in rank[name]["batch_indices"])
    assert sum(rank_results[0][name]["table"]["visits"]) == trained_row_count - 3  # the full epoch pads 41 rows to 44


def test_resume_is_exact(rank_results):
    assert rank_results[0]["resumed"]["weights"] == rank_results[0]["padded"]["weights"]
    np.testing.assert_equal(rank_results[0]["resumed"]["table"], rank_results[0]["padded"]["table"])


@pytest.mark.parametrize(("name", "tolerance"), [("weighted", 1e-5), ("weighted bf16", 0.05)])
def test_gradient_equals_the_weighted_reference(rank_results, name, tolerance):
    torch.manual_seed(0)
    model, rows, count_terms = MODELS["causal language model"]()
    loss_sums = torch.stack([model(**collate_rows([row])).loss * count_terms(row) for row in rows[:4]])
    ((loss_sums * WEIGHTS).sum() / sum(map(count_terms, rows[:4]))).backward()
    assert (
        torch.dist(torch.tensor(rank_results[0][name]["gradient"]), flatten_gradients(model))
        < tolerance * flatten_gradients(model).norm()
    )


def test_removing_padding_keeps_the_gradient(rank_results):
    actual, expected = rank_results[0]["padding removed"], rank_results[0]["padding kept"]
    assert actual["trimmed_share"] > 0.5 and actual["gradient"] == pytest.approx(expected["gradient"], abs=1e-5)


def test_packing_keeps_the_gradient(rank_results):
    actual, expected = rank_results[0]["packed"], rank_results[0]["unpacked"]
    assert actual["trimmed_share"] > 0.3 and actual["gradient"] == pytest.approx(expected["gradient"], abs=1e-5)
