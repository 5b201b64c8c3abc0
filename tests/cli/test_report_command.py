import shutil
import subprocess
import sys

import pytest

from hf_dihcl.cli.main import main
from toys import build_dataset, train_trainer


def test_command_reports_on_an_unfinished_run(tmp_path):
    settings = {"num_train_epochs": 8, "per_device_train_batch_size": 10, "save_strategy": "steps", "save_steps": 30}
    train_trainer(tmp_path / "finished", {"budget": 0.5}, data=build_dataset(300), **settings)
    shutil.copytree(tmp_path / "finished" / "checkpoint-30", tmp_path / "checkpoint-30")
    main(["report", str(tmp_path)])
    assert "up to step 30 of 240" in (tmp_path / "_dihcl_report.html").read_text(encoding="utf-8")


def test_command_quotes_rows_of_the_dataset(tmp_path, capsys):
    train_trainer(tmp_path / "run")
    build_dataset().to_parquet(tmp_path / "data" / "train.parquet")
    main(["report", str(tmp_path / "run"), "--dataset", str(tmp_path / "data"), "--output", str(tmp_path / "a.html")])
    assert capsys.readouterr().out.endswith(f"{tmp_path / 'a.html'}\n")
    assert "<q>row " in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_command_exits_with_an_error_without_a_run(tmp_path, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["report", str(tmp_path), "--output", str(tmp_path / "page.html")])
    assert exit_info.value.code == 1 and "no run of" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("statement", "modules"),
    [
        ("from hf_dihcl import *", {"matplotlib", "hf_dihcl.models"}),
        ("import hf_dihcl.cli.main", {"matplotlib", "datasets", "torch"}),
    ],
)
def test_import_does_not_load_unneeded_modules(statement, modules):
    code = f"import sys; {statement}; print(sorted({modules} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
