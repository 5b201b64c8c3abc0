import json
import statistics
from pathlib import Path

import transformers as hf
from PIL import Image

from hf_dihcl.cli.main import main
from zoo import build_bert, build_tokenizer


def test_runs_are_paired_on_held_out_training_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    build_bert(hf.BertModel).save_pretrained("model")
    build_tokenizer().save_pretrained("model")
    Path("data").mkdir()
    for name in ("train", "test"):
        Path("data", f"{name}.csv").write_text("text,label\n" + "3 4,a\n7 8,b\n" * 20)
    flags = "--model_name_or_path model --seeds 2 --num_train_epochs 3 --budget 1 --use_cpu --bf16 false"
    main(["compare", "data", *flags.split()])

    output, runs = capsys.readouterr().out, json.loads(Path("comparison/comparison.json").read_text())["runs"]
    losses = {name: [run["eval_metrics"]["loss"] for run in results] for name, results in runs.items()}
    assert losses["DIHCLTrainer"] == losses["Trainer"] and len(set(losses["Trainer"])) == 2
    assert "34 train, 6 validation\n" in output and "It pays" not in output and "train_runtime" not in output
    assert f"{statistics.mean(losses['Trainer']):.4f} ± {statistics.stdev(losses['Trainer']):.4f}" in output
    with Image.open("comparison/comparison.png") as image:
        assert image.format == "PNG"
    assert sorted(path.name for path in Path("comparison").iterdir()) == ["comparison.json", "comparison.png"]
