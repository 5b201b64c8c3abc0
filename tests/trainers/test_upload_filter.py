"""Which files are uploaded, with the Hub client's requests replaced in this process."""

import io
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import HfApi
from transformers import PreTrainedConfig, Trainer

from hf_dihcl import DIHCLMixin
from hf_dihcl.checkpoint.directory import load_run
from hf_dihcl.checkpoint.marks import REPORT_FILE, TABLE_FILE, build_report_mark
from hf_dihcl.checkpoint.storage import STATE_FILE
from hf_dihcl.data.source_record import SOURCE_RECORD_FILE
from toys import Net, build_dataset, build_syllabus_trainer, build_trainer

MODEL_FILES = {"README.md", "model.safetensors", "training_args.bin"}


@pytest.fixture
def uploaded_files(monkeypatch):
    files = {}

    def create_commit(self, *, operations, **kwargs):
        files.update({each.path_in_repo: Path(each.path_or_fileobj).read_bytes() for each in operations})

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(HfApi, "create_repo", lambda self, repo_id, **kwargs: SimpleNamespace(repo_id=repo_id))
    monkeypatch.setattr(HfApi, "_validate_yaml", lambda *args, **kwargs: None)
    monkeypatch.setattr(HfApi, "create_commit", create_commit)
    return files


def train_model(build, output_directory, config=None, **settings):
    model = Net()
    model.config = PreTrainedConfig()
    trainer = build(output_directory, config, model, hub_model_id="me/model", **settings)
    trainer.train()
    return trainer


def write_report(path, output_directory):
    path.write_text(f"<!doctype html>\n{build_report_mark(load_run(output_directory).run_id)}")


@pytest.mark.parametrize(
    ("build", "push_scores"), [(build_trainer, False), (build_trainer, True), (build_syllabus_trainer, False)]
)
def test_only_requested_scores_of_this_run_are_uploaded(tmp_path, uploaded_files, build, push_scores):
    earlier_trainer, directory = train_model(build_trainer, tmp_path, {"push_scores": True}), tmp_path / "a[0]" / "b*"
    earlier_trainer.push_to_hub()
    directory.mkdir(parents=True)
    write_report(directory / "[old]", tmp_path)
    (directory / "weights.bin").write_bytes((tmp_path / STATE_FILE).read_bytes())
    (directory / "table").write_bytes((tmp_path / TABLE_FILE).read_bytes())
    earlier_trainer.hardness_table().to_csv(tmp_path / "export.csv")
    earlier_trainer.hardness_table().to_json(tmp_path / "export.json")
    (directory / "notes[1].html").write_text("public")
    for parent in (tmp_path, directory):
        (parent / SOURCE_RECORD_FILE).write_text("{}")
    uploaded_files.clear()

    trainer = train_model(build, tmp_path, {"push_scores": True} if push_scores else None)
    write_report(tmp_path / REPORT_FILE, tmp_path)
    write_report(directory / "new?", tmp_path)
    trainer.push_to_hub()
    requested_files = {TABLE_FILE, REPORT_FILE, "a[0]/b*/new?"} if push_scores else set()
    assert set(uploaded_files) - {"task_mixture.json"} == MODEL_FILES | {"a[0]/b*/notes[1].html"} | requested_files


def test_checkpoint_push_keeps_the_strategy_and_describes_this_run(tmp_path, uploaded_files):
    train_model(build_trainer, tmp_path, data=build_dataset(20)).create_model_card()
    settings = {"push_to_hub": True, "hub_strategy": "checkpoint", "hub_always_push": True}
    train_model(build_syllabus_trainer, tmp_path, save_strategy="steps", save_steps=4, **settings)
    assert b'"global_step": 12,' in uploaded_files["last-checkpoint/trainer_state.json"]
    assert f"last-checkpoint/{STATE_FILE}" not in uploaded_files
    assert torch.load(io.BytesIO(uploaded_files["training_args.bin"]), weights_only=False).hub_strategy == "checkpoint"
    assert b"Of 12 steps" in uploaded_files["README.md"] and b"hardness" not in uploaded_files["README.md"]


def test_push_override_of_another_base_class_runs_and_is_filtered(tmp_path, uploaded_files):
    class NotesTrainer(Trainer):
        def push_to_hub(self, **kwargs):
            (tmp_path / "notes.txt").write_text("public")
            write_report(tmp_path / "page.html", tmp_path)
            return super().push_to_hub(**kwargs)

    train_model(
        build_trainer, tmp_path, trainer_class=type("CombinedTrainer", (DIHCLMixin, NotesTrainer), {})
    ).push_to_hub()
    assert set(uploaded_files) == MODEL_FILES | {"notes.txt"}
