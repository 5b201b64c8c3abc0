import json
import re
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers as hf
from PIL import Image

from hf_dihcl import load_hardness_table
from hf_dihcl.cli.main import main
from hf_dihcl.cli.terminal import LossProgressCallback
from hf_dihcl.data.source_record import load_source_record
from zoo import SMALL_SIZES, build_gpt2, build_tokenizer

TEXTS = ["3 4 5", "7 8"]


@pytest.fixture(autouse=True)
def enter_directory_with_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    for name, model in {
        "bert": hf.BertModel(hf.BertConfig(vocab_size=20, **SMALL_SIZES)),
        "gpt": build_gpt2(0.02),
    }.items():
        model.save_pretrained(name)
        build_tokenizer().save_pretrained(name)


def write_rows(labels, path="rows.jsonl", columns=("text", "label")):
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(TEXTS, labels, strict=True)]
    Path(path).write_text("\n".join(map(json.dumps, rows * 20)))


def run_train(*flags, data="rows.jsonl", model="bert", output_directory="run"):
    settings = f"--model_name_or_path {model} --learning_rate 0.02 --use_cpu --bf16 false --save_steps 0.34"
    main(["train", data, "--output_dir", output_directory, *settings.split(), *flags])


def read_lines(capsys):
    return dict(re.findall(r"(?m)^(\w+(?: \w+)?)  +(.*)$", capsys.readouterr().out))


def test_classifier_is_described_trained_and_loadable(capsys):
    Path("rows.csv").write_text(
        "Title\ntext;topic;id\n;x;0\n" + "3 4 5;Billing;1\n7 8;refund;2\n3 4 5;billing ;3\n" * 10
    )
    run_train(data="rows.csv")
    lines = read_lines(capsys)
    assert lines["Columns"] == "text = 'text', label = 'topic' (not used: id)"
    assert (lines["Rows"], lines["Classes"]) == ("25 train, 5 validation", "2: Billing (20), refund (10)")
    assert lines["Left out"].endswith("row 3") and "accuracy 1," in lines["Validation"]
    assert not re.match("[1-9]", lines["Suspects"]) and Path(lines["Report"]).is_file()
    assert [item["label"] for item in hf.pipeline("text-classification", "run")(TEXTS)] == ["Billing", "refund"]
    assert len(load_source_record("run").row_numbers) == 25


def test_regression_predicts_in_the_targets_units():
    write_rows([1000.5, 3000.5])
    run_train("--task", "regression")
    scores = [item["score"] for item in hf.pipeline("text-classification", "run")(TEXTS)]
    assert scores == pytest.approx([1000, 3000], abs=300)


def test_id_column_reaches_the_hardness_table():
    Path("rows.csv").write_text("key,text,label\n07,3,a\n08,4,\n09,5,b\n")
    run_train("--id_column", "key", "--train_val_split", "0", "--max_steps", "2", data="rows.csv")
    assert list(load_hardness_table("run")["row_id"]) == ["07", "09"]


def test_multi_label_classifier_predicts_each_label():
    write_rows([["a", "b"], ["c"]])
    run_train()
    predictions = hf.pipeline("text-classification", "run", top_k=None)(TEXTS)
    assert [{item["label"] for item in items if item["score"] > 0.5} for items in predictions] == [{"a", "b"}, {"c"}]


def test_completions_are_learnt(capsys):
    write_rows(["9 6", "4"], columns=("prompt", "completion"))
    run_train("--num_train_epochs", "8", model="gpt")
    assert "token_accuracy 1," in read_lines(capsys)["Validation"]
    [output] = hf.pipeline("text-generation", "run")("3 4 5", max_new_tokens=5, do_sample=False, return_tensors=True)
    assert output["generated_token_ids"] == [3, 4, 5, 9, 6, 2]


def test_image_directory_is_trained_on_and_its_test_split_is_only_reported(capsys):
    for path in (
        f"{split}/{colour}/{i}.png" for split in ("train", "test") for colour in ("red", "blue") for i in range(10)
    ):
        Path("photos", path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), path.split("/")[1]).save(Path("photos", path))
    run_train(
        "--eval_strategy",
        "steps",
        "--eval_steps",
        "0.34",
        "--load_best_model_at_end",
        data="photos",
        model="dihcl_convnet_tiny",
    )
    lines = read_lines(capsys)
    assert lines["Rows"] == "17 train, 3 validation, 20 test" and "accuracy 1," in lines["Test"]
    history = json.loads(Path("run/trainer_state.json").read_text())["log_history"]
    evaluations = [log for log in history if "eval_loss" in log]
    assert {round(log["eval_samples_per_second"] / log["eval_steps_per_second"]) for log in evaluations} == {3}
    assert hf.pipeline("image-classification", "run")("photos/test/red/0.png")[0]["label"] == "red"


def test_interrupted_run_resumes_to_the_same_weights(monkeypatch, capsys):
    def interrupt_step(self, args, state, control, **kwargs):
        if state.global_step == 20:
            raise KeyboardInterrupt

    write_rows(["a", "b"])
    run_train(output_directory="uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(LossProgressCallback, "on_step_end", interrupt_step)
        run_train()
    assert [path.name for path in Path("run").glob("checkpoint-*")] == ["checkpoint-14"]
    for _ in ("after the interruption", "after the end"):
        run_train()
        assert "Resuming" in read_lines(capsys)
        assert Path("run/model.safetensors").read_bytes() == Path("uninterrupted/model.safetensors").read_bytes()


def test_another_run_is_never_overwritten(capsys):
    write_rows(["a", "b"])
    run_train("--max_steps", "2")
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    write_rows(["b", "a"], "other.jsonl")
    for max_steps, options, cause in [
        ("3", {}, "another value of --max_steps"),
        ("2", {"data": "other.jsonl"}, "other data"),
        ("2", {"output_directory": "bert"}, "another program"),
    ]:
        with pytest.raises(SystemExit):
            run_train("--max_steps", max_steps, **options)
        assert cause in capsys.readouterr().err
    assert all(path.read_bytes() == content for path, content in files.items())


def test_push_uploads_the_model_without_the_data_or_its_path(monkeypatch):
    files = {}

    def create_commit(self, *, operations, **kwargs):
        files.update({each.path_in_repo: Path(each.path_or_fileobj).read_bytes() for each in operations})

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda _, name, **kwargs: SimpleNamespace(repo_id=name))
    monkeypatch.setattr(huggingface_hub.HfApi, "_validate_yaml", lambda *args, **kwargs: None)
    monkeypatch.setattr(huggingface_hub.HfApi, "create_commit", create_commit)
    write_rows(["a", "b"], "private.jsonl")
    run_train("--push_to_hub", "--hub_model_id", "me/model", "--max_steps", "2", data="private.jsonl")
    assert {"README.md", "model.safetensors", "config.json"} <= files.keys()
    assert [name for name, content in files.items() if "_dihcl" in name or b"private.jsonl" in content] == []


def test_named_sources_are_mixed_and_reported_and_the_run_resumes(capsys):
    write_rows(["a", "b"], "first.jsonl")
    Path("second.csv").write_text("text,label\n" + "9 9,c\n3 4 5,a\n" * 10)
    flags = "--output_dir run --model_name_or_path bert --learning_rate 0.02 --use_cpu --bf16 false --max_steps 20"
    argv = ["train", "news=first.jsonl", "second.csv", *flags.split(), "--signal", "fixed"]
    main([*argv, "--task_prior", '{"news": 3, "second": 1}'])
    lines = read_lines(capsys)
    assert (lines["Data"], lines["Mixture"]) == ("news (34), second (17)", "news 75%, second 25%")
    assert "The mixture over time" in Path(lines["Report"]).read_text(encoding="utf-8")
    record, labels = load_source_record("run"), load_hardness_table("run")["label_name"][:]
    assert {record.source_indices[index] for index, label in enumerate(labels) if label == "c"} == {1}
    main([*argv, "--task_prior", '{"news": 3, "second": 1}'])
    assert "Resuming" in read_lines(capsys)


def test_blocks_of_mixed_texts_stay_within_their_source_and_each_end_is_held_out(capsys):
    for name, line in {"up": "3 4 5 6 7\n", "down": "9 8\n"}.items():
        Path(f"{name}.txt").write_text(line * 41)
    flags = "--output_dir run --model_name_or_path gpt --use_cpu --bf16 false --block_size 8 --target_task down"
    main(["train", "up.txt", "down.txt", *flags.split()])
    assert read_lines(capsys)["Data"] == "up (22), down (9)"
    record = load_source_record("run")
    assert all(start <= end for start, end in zip(record.row_numbers, record.end_row_numbers, strict=True))


def test_source_without_a_validation_split_has_rows_held_out_beside_one_that_has(capsys):
    Path("split").mkdir()
    for name, row_count in {"whole": 40, "split/train": 20, "split/validation": 2}.items():
        lines = [f"{3 + row % 7} {3 + row // 7} {len(name) % 10},{'ab'[row % 2]}" for row in range(row_count)]
        Path(f"{name}.csv").write_text("\n".join(["text,label", *lines]))
    flags = "--output_dir run --model_name_or_path bert --use_cpu --bf16 false --max_steps 2"
    main(["train", "whole.csv", "split", *flags.split()])
    lines = read_lines(capsys)
    assert (lines["Data"], lines["Rows"]) == ("whole (34), split (20)", "54 train, 8 validation")
