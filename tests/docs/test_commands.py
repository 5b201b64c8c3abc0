"""Run the manual's shell commands in order, on small local stand-ins for the data and the models that they name."""

import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from datasets import ClassLabel, Dataset
from PIL import Image

from hf_dihcl.checkpoint.directory import load_run
from hf_dihcl.cli.main import main
from hf_dihcl.pipelines.training import run_trainer
from zoo import SMALL_SIZES, build_gpt2, build_tokenizer

ROOT = Path(__file__).parents[2]
PROGRAMS = ("hf-dihcl", "python", "torchrun")
SHORT_RUN_FLAGS = "--use_cpu --bf16 false --max_steps 2 --per_device_train_batch_size 4 --dataloader_num_workers 0"
MODEL_BY_WORD = {
    "tickets.csv|text_classification": "bert",
    "manuals": "gpt",
    "cifar_dir|image_classification": "dihcl_convnet_tiny",
}


def read_commands(page):
    text = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))
    commands = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words for words in commands if words[0] in PROGRAMS]


def write_stand_ins():
    for name, model in {"bert": hf.BertModel(hf.BertConfig(vocab_size=20, **SMALL_SIZES)), "gpt": build_gpt2()}.items():
        model.save_pretrained(name)
        build_tokenizer().save_pretrained(name)
    for name in ("tickets.csv", "train.csv"):
        Path(name).write_text("text,label\n" + "".join(f"{n % 7 + 3} {n % 9 + 3},{'ab'[n % 2]}\n" for n in range(40)))
    for name in ("manuals.txt", "forum.txt", "logs.txt"):
        Path(name).write_text("3 4 5 6\n" * 600)
    Path("kjv.txt").write_text("Ge1:1 In the beginning God created the heaven and the earth.\n" * 9)
    (babi_directory := Path("tasks_1-20_v1-2/en-10k")).mkdir(parents=True)
    for split in ("train", "test"):
        (babi_directory / f"qa1_a_{split}.txt").write_text("1 Mary went home.\n2 Where is Mary? \thome\t1\n")
    images = [Image.fromarray(x) for x in np.random.default_rng(0).integers(255, size=(16, 32, 32, 3), dtype=np.uint8)]
    for index, image in enumerate(images):
        for directory in (Path(name, "ab"[index % 2]) for name in ("cifar_dir", "photos")):
            directory.mkdir(parents=True, exist_ok=True)
            image.save(directory / f"{index}.png")
    for name, column in {"uoft-cs/cifar10": "img", "zalando-datasets/fashion_mnist": "image"}.items():
        rows = Dataset.from_dict({column: images, "label": [0, 1] * 8}).cast_column(
            "label", ClassLabel(names=["a", "b"])
        )
        Path(name).mkdir(parents=True)
        for split in ("train", "test"):
            rows.to_parquet(f"{name}/{split}.parquet")


def run_command(words):
    """Run the command in this process, and return the path that it was to write."""
    line = " ".join(words)
    model = next((name for pattern, name in MODEL_BY_WORD.items() if re.search(pattern, line)), None)
    flags = SHORT_RUN_FLAGS.split() + (["--model_name_or_path", model] if model else [])
    if words[0] == "hf-dihcl":
        main(words[1:] + flags * (words[1] in ("train", "compare")))
    else:
        script, *argv = words[next(index for index, word in enumerate(words) if word.endswith(".py")) :]
        argv = [str(ROOT / word) if word.startswith("examples/") else word for word in argv] + flags
        argv += ["--task_characters", "2000"] * ("ngrams" in script)
        argv += ["--max_steps", "-1", "--num_train_epochs", "2"] * ("/paper/" in line)
        run_trainer(*importlib.import_module(Path(script).stem).prepare_trainer(argv))
    paths = [words[index + 1] for index, word in enumerate(words) if word.startswith("--output")]
    return Path(paths[0] if paths else "comparison" if "compare" in words else f"{words[2]}/_dihcl_report.html")


def prepare_run(words):
    """Train the run that a command reads, on the data that the command names."""
    data = words[words.index("--dataset") + 1] if "--dataset" in words else "tickets.csv"
    if not Path(words[2]).exists() or "--dataset" in words:
        shutil.rmtree(words[2], ignore_errors=True)
        flags = ["--model_name_or_path", "bert" if data.endswith(".csv") else "dihcl_convnet_tiny"]
        main(["train", data, "--output_dir", words[2], *flags, *SHORT_RUN_FLAGS.split()])
    decisions = {"format": 1, "run_id": load_run(words[2]).run_id, "decisions": [{"index": 0, "action": "drop"}]}
    Path("_dihcl_decisions.json").write_text(json.dumps(decisions))


@pytest.mark.parametrize(
    "page",
    [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if read_commands(page)],
    ids=lambda x: x.name,
)
def test_each_command_writes_its_output(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stand_ins()
    for words in read_commands(page):
        if words[1] in ("report", "clean", "export"):
            prepare_run(words)
        assert run_command(words).exists(), words
