import re
import subprocess
import sys

import pytest

from hf_dihcl.cli.main import main


@pytest.mark.parametrize("command", [[], ["train"], ["compare"]], ids=str)
def test_help_fits_a_screen_and_imports_no_large_library(command):
    report = "print(sorted({'numpy', 'torch', 'transformers'} & sys.modules.keys()), file=sys.stderr)"
    code = f"import atexit, sys; atexit.register(lambda: {report}); from hf_dihcl.cli.main import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", code, *command, "--help"], capture_output=True, text=True, check=True
    )
    assert result.stderr == "[]\n" and result.stdout.startswith("usage: hf-dihcl")
    assert len(result.stdout.splitlines()) <= 24


def test_full_help_lists_the_flags_of_every_class(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help-all"])
    flags = set(re.findall(r"--\w+", capsys.readouterr().out))
    assert {"--sheet_name", "--block_size", "--warmup_steps", "--trust_labels"} <= flags


def test_missing_extra_is_named_with_its_install_command(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\na,b\n")
    code = "import sys; sys.modules['PIL'] = None; from hf_dihcl.cli.main import main; main()"
    argv = [sys.executable, "-c", code, "train", "rows.csv", "--output_dir", "run"]
    result = subprocess.run(argv, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (
        1,
        "hf-dihcl: PIL is not installed. Run: pip install 'hf-dihcl[train]'\n",
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trian", "invalid choice"),
        ("train rows.csv", "--output_dir"),
        ("train absent.csv --output_dir run", "absent.csv does not exist"),
        ("train --seed 3 rows.csv --output_dir run", "DATA must come before"),
        ("train rows.csv --output_dir run --task sorting", "--task must be one of"),
        ("train rows.csv --output_dir run --train_val_split half", "invalid float value"),
        ("train rows.csv --output_dir run --learning_rat3 1", "--learning_rat3"),
        ("train rows.csv --output_dir run --budget 2", "budget must be"),
        ("train rows.csv --output_dir run --train_val_split 0 --eval_strategy epoch", "needs a validation split"),
        ("train rows.csv --output_dir run --model_name_or_path ./absent", "./absent"),
        ("compare rows.csv --seeds 0", "--seeds must be positive"),
    ],
)
def test_mistake_gives_one_line_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("text,label\na,b\nc,d\n")
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split())
    [line] = capsys.readouterr().err.splitlines()
    assert exit_info.value.code and cause in line
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]
