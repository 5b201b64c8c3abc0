import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hf_dihcl.checkpoint import storage
from hf_dihcl.checkpoint.directory import choose_start_time, load_run
from hf_dihcl.checkpoint.migrations import migrate
from hf_dihcl.checkpoint.storage import FORMAT, STATE_FILE, NewerFormatError, RunState, load_state, save_state

FIXTURES = Path(__file__).parents[1] / "fixtures"


def save_run(directory, step=1, run_id="a", start_time=1):
    save_state(RunState("Test", step, 1, {}, {"values": np.arange(3)}, {}, run_id, start_time), directory)


@pytest.mark.parametrize("version", ["0", "1", "2", str(FORMAT + 1), "x"])
def test_damaged_format_version_is_reported_as_damage(tmp_path, version):
    save_run(tmp_path)
    path = tmp_path / STATE_FILE
    path.write_bytes(path.read_bytes().replace(f'"format":"{FORMAT}"'.encode(), f'"format":"{version}"'.encode()))
    with pytest.raises(ValueError, match="is damaged"):
        load_run(tmp_path)


@pytest.mark.parametrize(("original", "version"), [(1, 2), (2, 1), (2, 3), (2, 6)])
def test_damaged_version_of_an_old_format_is_reported_as_damage(tmp_path, original, version):
    content = (FIXTURES / f"format-{original}" / "checkpoint-13" / STATE_FILE).read_bytes()
    (tmp_path / STATE_FILE).write_bytes(content.replace(b'"format":"%d"' % original, b'"format":"%d"' % version))
    with pytest.raises(ValueError, match="is damaged"):
        load_state(tmp_path)


@pytest.mark.parametrize(("check_count", "expected"), [(0, None), (1, False), (2, False)])
def test_run_that_was_checked_without_packing_continues_without_it(check_count, expected):
    _, metadata = migrate("DIHCLTrainer", ({}, {"padding.check_count": check_count}), 5, FORMAT)
    assert metadata.get("padding.can_pack") is expected


def test_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", 99)
        save_run(tmp_path)
    with pytest.raises(NewerFormatError, match="has format 99.*Upgrade"):
        load_run(tmp_path)


def test_latest_run_is_found_despite_step_numbers_clocks_and_copying(tmp_path):
    original, future_time = tmp_path / "original", 2**62
    save_run(original, 90, "old", future_time)
    save_run(original / "checkpoint-90", 90, "old", future_time)
    start_time = choose_start_time(original)
    for step in (9, 10):
        save_run(original / f"checkpoint-{step}", step, "new", start_time)
    copy = shutil.copytree(original, tmp_path / "copy")
    os.utime(copy / "checkpoint-10" / STATE_FILE, (0, 0))
    state = load_run(copy)
    assert (state.run_id, state.step) == ("new", 10)


def test_stored_run_is_read_without_transformers():
    code = (
        "import sys; from hf_dihcl.checkpoint.directory import load_run; import hf_dihcl.syllabus.scheduler as module;"
        "module.TaskScheduler.from_state_dict(load_run(sys.argv[1]).decode_state_dict()['scheduler']);"
        "sys.exit('transformers' in sys.modules)"
    )
    checkpoint = FIXTURES / "format-1" / "syllabus-checkpoint-7"
    assert subprocess.run([sys.executable, "-c", code, checkpoint]).returncode == 0
