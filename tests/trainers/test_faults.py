"""Runs that are killed, pre-empted or out of disk. `--kills N` sets the count of kills for each set-up."""

import json
import random
import time
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import count

import pytest

from hf_dihcl.checkpoint.integrity import is_half_written
from jobs import Job

parametrize_trainer = pytest.mark.parametrize("trainer_type", ["rows", "tasks", "bandit"])


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    @cache
    def run_job(trainer_type, layout):
        """The result, and the seconds that training took."""
        job = Job(tmp_path_factory.mktemp("uninterrupted"), trainer_type, layout)
        actual = job.run()
        assert "error" not in actual[0] and actual[0] == actual[-1]
        return actual, (job.directory / "0.json").stat().st_mtime - (job.directory / "started").stat().st_mtime

    return run_job


def resume_job(job):
    """Restart as a job script does, with no manual step. Return the result, and the state that the run was in."""
    checkpoints = list(job.directory.glob("node-*/*checkpoint-*"))
    if not checkpoints:
        return job.run(), "no checkpoint"
    outcome = "half-written checkpoint" if any(map(is_half_written, checkpoints)) else "complete checkpoints"
    saved_steps = [int(path.name.removeprefix("saved-")) for path in job.directory.glob("saved-*")]
    result = replace(job, resume=True).run()
    assert int((job.directory / "started").read_text()) >= max(saved_steps, default=0), result
    return result, outcome


@pytest.mark.parametrize("trainer_type", ["rows", "stream", "tasks", "bandit", "command"])
@pytest.mark.parametrize("layout", ["one process", "two processes", "two nodes"])
def test_a_killed_run_ends_as_the_uninterrupted_one(tmp_path, uninterrupted, request, trainer_type, layout):
    (expected, seconds), rng, outcomes = (
        uninterrupted(trainer_type, layout),
        random.Random(trainer_type + layout),
        Counter(),
    )
    attempts = count()
    while outcomes.total() < request.config.getoption("kills"):
        job, delay = Job(tmp_path / str(next(attempts)), trainer_type, layout), rng.uniform(0, seconds)
        processes = job.start()
        time.sleep(delay)
        finished = (job.directory / "0.json").exists()
        for process in rng.sample(processes, len(processes)):
            process.kill()
            process.join()
        if finished:  # too late to count, and the next tries come sooner
            seconds = delay
            continue
        actual, outcome = resume_job(job)
        assert actual == expected
        outcomes[outcome] += 1
    print(f"\n{json.dumps({'run': trainer_type, 'layout': layout, 'exact_resumes': outcomes})}")


@parametrize_trainer
@pytest.mark.parametrize(("layout", "step"), [("one process", 5), ("one process", 11), ("two processes", 14)])
def test_sigterm_saves_at_the_end_of_the_step_on_every_process(tmp_path, uninterrupted, trainer_type, layout, step):
    job = Job(tmp_path, trainer_type, layout)
    assert {each["step"] for each in replace(job, sigterm_at=step).run()} == {step}
    assert replace(job, resume=f"checkpoint-{step}").run() == uninterrupted(trainer_type, layout)[0]


@parametrize_trainer
@pytest.mark.parametrize("max_file_size", [0, 13_000])
def test_a_full_disk_leaves_earlier_checkpoints_intact(tmp_path, uninterrupted, trainer_type, max_file_size):
    job = Job(tmp_path, trainer_type)
    assert "error" in replace(job, disk_full=(7, max_file_size)).run()[0]
    assert resume_job(job) == (uninterrupted(trainer_type, "one process")[0], "half-written checkpoint")


@parametrize_trainer
def test_another_number_of_processes_keeps_the_state(tmp_path, uninterrupted, trainer_type):
    Job(tmp_path, trainer_type, "two processes", sigterm_at=14).run()
    (actual,), (expected,) = (
        Job(tmp_path, trainer_type, resume=True).run(),
        uninterrupted(trainer_type, "one process")[0],
    )
    assert actual["step"] == expected["step"]
    if trainer_type == "rows":
        # Two processes repeat 3 rows in an epoch to fill their last batches.
        actual_visits, expected_visits = (sum(json.loads(each["state"])["visits"]) for each in (actual, expected))
        assert actual_visits == pytest.approx(expected_visits, abs=3)


@pytest.mark.parametrize("row_count", [1, 3, 5])
def test_fewer_rows_than_a_batch_hang_no_process(tmp_path, row_count):
    first, second = Job(tmp_path, layout="two processes", row_count=row_count, batchnorm=True).run()
    assert first == second and min(json.loads(first["state"])["visits"]) >= 1
