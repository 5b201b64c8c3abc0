"""Both trainers under DDP, FSDP2, DeepSpeed and tensor parallelism, against one process with the same global batch."""

import json
from functools import cache

import numpy as np
import pytest

from launcher import run_processes
from setups import LOAD_TIME_SIZES, Setup, collect_results, save_initial_model

LAUNCHES = [(2, "ddp", "fsdp2", "loaded_fsdp2"), (2, "zero1", "zero2", "zero3"), (4, "tensor")]
SETUP_NAMES = [name for _, *names in LAUNCHES for name in names]
SHARDED_NAMES = SETUP_NAMES[1:]


@pytest.fixture(scope="module")
def get_results(tmp_path_factory):
    """Return a function from a set-up's name to the results of each of its processes."""
    directory = tmp_path_factory.mktemp("setups")
    save_initial_model(directory)

    @cache
    def launch_setups(process_count, *names):
        run_processes(process_count, "setups.py", directory, *names)

    @cache
    def read_results(name):
        if name == "single":
            return [collect_results(Setup(name, directory))]
        launch_setups(*next(each for each in LAUNCHES if name in each))
        return [json.loads(path.read_text()) for path in sorted(directory.glob(f"{name}-*.json"))]

    return read_results


def assert_close_runs(actual, expected):
    assert actual["logits"] == pytest.approx(expected["logits"], abs=1e-3)
    assert actual["losses"] == pytest.approx(expected["losses"], abs=1e-3)


@pytest.mark.parametrize("name", SETUP_NAMES)
@pytest.mark.parametrize("run", ["default_engine", "padding_free"])
def test_row_losses_and_weights_equal_those_of_one_process(get_results, name, run):
    expected = get_results("single")[0][run]
    assert expected["visits_saved"] > 0 or run == "padding_free"
    for results in get_results(name):
        assert_close_runs(results[run], expected)
        assert results[run]["table"]["visits"] == expected["table"]["visits"]
        assert results[run]["table"]["last_loss"] == pytest.approx(expected["table"]["last_loss"], abs=1e-3)


@pytest.mark.parametrize("name", SETUP_NAMES)
@pytest.mark.parametrize("run", ["syllabus", "prediction_gain"])
def test_syllabus_and_weights_equal_those_of_one_process(get_results, name, run):
    expected = get_results("single")[0][run]
    assert abs(expected["syllabus"]["hard"] - 0.5) > 0.01
    for results in get_results(name):
        assert_close_runs(results[run], expected)
        assert results[run]["syllabus"] == pytest.approx(expected["syllabus"], abs=1e-3)


@pytest.mark.parametrize("name", [name for name in SETUP_NAMES if name not in LOAD_TIME_SIZES])
@pytest.mark.parametrize(
    ("run", "resumed_run"), [("default_engine", "resumed_engine"), ("syllabus", "resumed_syllabus")]
)
def test_resume_is_exact(get_results, name, run, resumed_run):
    results = get_results(name)[0]
    for key in ("logits", "table", "syllabus"):
        np.testing.assert_equal(results[resumed_run][key], results[run][key])


@pytest.mark.parametrize("name", SHARDED_NAMES)
def test_signal_that_reads_sharded_gradients_is_refused_and_is_not_the_default(get_results, name):
    for results in get_results(name):
        assert "signal='gpg' reads whole weights or gradients, which FSDP" in results["gradient_gain"]
        assert len(results["targeted_syllabus"]["losses"]) == 16


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "zero3"])
def test_both_mixins_together_equal_one_process(get_results, name):
    assert_close_runs(*(get_results(each)[0]["both_mixins"] for each in (name, "single")))


def test_alignment_under_ddp_equals_that_of_one_process(get_results):
    assert_close_runs(*(get_results(name)[0]["targeted_syllabus"] for name in ("ddp", "single")))


@pytest.mark.parametrize("name", ["fsdp2", "zero1", "zero2", "zero3"])
def test_router_loss_trains_as_under_trainer(get_results, name):
    expected, actual = get_results(name)[0]["experts"]
    assert actual == pytest.approx(expected, rel=1e-5) and len(expected) == 3


def test_deepspeeds_own_schedule_follows_the_plain_run_or_is_refused_beside_the_cosine(get_results):
    results = get_results("zero1")[0]
    plain, thinned = results["engine_schedule"]
    assert thinned["visits_saved"] > 0 and thinned["learning_rates"] == pytest.approx(plain["learning_rates"])
    assert "DeepSpeed's config has a scheduler" in results["two_schedules"]


def test_processes_agree_on_a_loss_that_only_one_can_identify(get_results):
    for results in get_results("ddp"):
        assert results["unreadable_loss"].startswith("Cannot determine each row's loss")
        assert results["gathering_loss"] == 4
