import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from datasets import ClassLabel, Dataset, Features
from datasets import Image as ImageFeature
from nltk.lm import KneserNeyInterpolated
from nltk.util import everygrams
from PIL import Image

import run_babi
import run_causal_lm
import run_image_classification
import run_ngrams
import run_repeat_copy
import run_source_mix
import run_text_classification
from hf_dihcl.data.images import list_images
from hf_dihcl.data.source_record import load_source_record
from hf_dihcl.pipelines.training import run_job, run_trainer
from zoo import SMALL_SIZES, build_bert, build_gpt2, build_tokenizer

RECIPES_DIRECTORY = Path(__file__).parents[2] / "examples" / "recipes"
CPU_FLAGS = ["--use_cpu", "--bf16", "false", "--disable_tqdm", "true", "--dataloader_num_workers", "0"]
COLOURS = {"café": (230, 20, 20), "Zoë": (20, 20, 230)}


def run_script(module, tmp_path, *argv):
    argv = [*map(str, argv), *CPU_FLAGS, "--output_dir", str(tmp_path / "out")]
    if hasattr(module, "SCRIPT"):
        job, trainer = module.SCRIPT.prepare_run(argv)
        return trainer, run_job(job, trainer)
    trainer, card_metadata = module.prepare_trainer(argv)
    return trainer, run_trainer(trainer, card_metadata)


def generate_image(colour, size, seed):
    noise = np.random.default_rng(seed).integers(-20, 20, (*size[::-1], 3))
    return Image.fromarray((noise + colour).astype(np.uint8))


def write_image_directory(directory, size):
    for name, colour in COLOURS.items():
        (directory / name).mkdir(parents=True)
        for index in range(20):
            generate_image(colour, size, index).save(directory / name / f"{index}.png")
    return directory


@pytest.mark.parametrize(("size", "flags"), [((28, 28), []), ((150, 120), ["--image_size", 100])])
def test_image_directory_trains_and_pipeline_matches_predictions(tmp_path, size, flags):
    trainer, metrics = run_script(
        run_image_classification,
        tmp_path,
        RECIPES_DIRECTORY / "small_images.json",
        *("--train_dir", write_image_directory(tmp_path / "images", size), "--model_name_or_path", "dihcl_wrn_10_1"),
        *("--num_train_epochs", 4, "--per_device_train_batch_size", 4, "--learning_rate", 0.02, *flags),
    )
    assert metrics["eval_accuracy"] == 1 and metrics["dihcl/visits"] < metrics["dihcl/plain_visits"] == 4 * 34
    trained_paths = load_source_record(tmp_path / "out").image_paths
    first_held_out = next(path for path in list_images(tmp_path / "images") if path not in trained_paths)
    top_prediction = hf.pipeline("image-classification", str(tmp_path / "out"))(
        str(tmp_path / "images" / first_held_out)
    )[0]
    expected = torch.tensor(trainer.predict(trainer.eval_dataset).predictions[0]).softmax(0)
    assert top_prediction["label"] == sorted(COLOURS)[expected.argmax()]
    assert top_prediction["score"] == pytest.approx(expected.max().item(), abs=1e-5)


def test_image_formats_and_modes_decode_to_same_pixels(tmp_path):
    clean = np.zeros((28, 28, 3), np.uint8)
    clean[:10] = 255
    image, exif_data = Image.fromarray(clean), Image.Exif()
    exif_data[0x0112] = 3
    for name in COLOURS:
        (directory := tmp_path / "images" / name).mkdir(parents=True)
        for mode, file in [("L", "a.png"), ("RGBA", "b.PNG"), ("P", "c.gif"), ("CMYK", "d.tiff"), ("1", "e.bmp")]:
            image.convert(mode).save(directory / file)
        image.rotate(180).save(directory / "f.png", exif=exif_data)
        for non_image_file in ("Thumbs.db", ".DS_Store", "notes.txt", "._a.png"):
            (directory / non_image_file).write_text("stray")
    flags = ["--train_dir", str(tmp_path / "images"), "--model_name_or_path", "dihcl_convnet_tiny", *CPU_FLAGS]
    trainer, _ = run_image_classification.prepare_trainer([*flags, "--output_dir", str(tmp_path / "out")])
    pixels = torch.cat([trainer.train_dataset.pixels, trainer.eval_dataset.pixels])
    assert len(pixels) == 12 and (pixels.numpy() == clean).all()


def test_a_transformers_image_model_trains_from_scratch(tmp_path):
    hf.ViTConfig(patch_size=8, **SMALL_SIZES).save_pretrained(tmp_path / "vit")
    hf.ViTImageProcessor().save_pretrained(tmp_path / "vit")
    data = [
        "--train_dir",
        write_image_directory(tmp_path / "images", (20, 20)),
        "--image_size",
        16,
        "--learning_rate",
        0.01,
    ]
    _, metrics = run_script(
        run_image_classification, tmp_path, "--model_name_or_path", tmp_path / "vit", "--from_scratch", *data
    )
    assert metrics["eval_accuracy"] == 1
    assert (
        hf.pipeline("image-classification", str(tmp_path / "out"))(generate_image(COLOURS["Zoë"], (30, 30), 0))[0][
            "label"
        ]
        == "Zoë"
    )


# The mode and size of each dataset's images, its classes, and its splits.
DATASET_SHAPES = {
    "birdsnap": ("RGB", (640, 427), 500, ["train"]),
    "cifar10": ("RGB", (32, 32), 10, ["train", "test"]),
    "cifar100": ("RGB", (32, 32), 100, ["train", "test"]),
    "fashion_mnist": ("L", (28, 28), 10, ["train", "test"]),
    "fgvc_aircraft": ("RGB", (1024, 683), 100, ["train", "val", "test"]),
    "food101": ("RGB", (512, 384), 101, ["train", "validation"]),
    "imagenet": ("RGB", (500, 375), 1000, ["train", "validation", "test"]),
    "kmnist": ("L", (28, 28), 10, ["train", "test"]),
    "stanford_cars": ("RGB", (600, 400), 196, ["train", "test"]),
    "stl10": ("RGB", (96, 96), 10, ["train", "test"]),
    "svhn": ("RGB", (32, 32), 10, ["train", "test", "extra"]),
}


@pytest.mark.parametrize("recipe", sorted((RECIPES_DIRECTORY / "paper").glob("*.json")), ids=lambda path: path.stem)
def test_each_paper_recipe_runs_on_data_of_its_shape(tmp_path, recipe):
    settings, (mode, size, classes, splits) = json.loads(recipe.read_text()), DATASET_SHAPES[recipe.stem]
    image, label = settings["image_column_name"], settings["label_column_name"]
    columns = {
        image: [generate_image((99, 99, 99), size, seed).convert(mode) for seed in range(5)],
        label: [0, 0, 1, 1, 2],
    }
    rows = Dataset.from_dict(columns, Features({image: ImageFeature(), label: ClassLabel(classes)}))
    for split in splits:
        rows.to_parquet(tmp_path / recipe.stem / f"{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
    card_metadata = {"configs": [{"config_name": settings.get("dataset_config_name", "default"), "data_files": files}]}
    (tmp_path / recipe.stem / "README.md").write_text(f"---\n{json.dumps(card_metadata)}\n---\n")

    scale_down_flags = ["--num_train_epochs", 2, "--max_train_samples", 4, "--max_eval_samples", 1, "--shrink", 0.5]
    scale_down_flags += ["--per_device_train_batch_size", 2, "--save_strategy", "no"]
    argv = [
        recipe,
        "--dataset_name",
        tmp_path / recipe.stem,
        *scale_down_flags,
        *CPU_FLAGS,
        "--output_dir",
        tmp_path / "out",
    ]
    trainer, _ = run_image_classification.prepare_trainer([*map(str, argv)])
    assert trainer.train().metrics["dihcl/visits"] == 4 + 2
    assert trainer.predict(trainer.eval_dataset).predictions.shape == (1, classes)
    assert trainer.train_dataset[0]["pixel_values"].shape == (3, settings["image_size"], settings["image_size"])
    assert (trainer.dihcl_config.new_observation_weight, trainer.dihcl_config.episodes) == (0.95, [1, 2])


def test_text_classification_learns_string_labels(tmp_path):
    torch.manual_seed(0)
    build_bert(hf.BertModel).save_pretrained(tmp_path / "model")
    build_tokenizer().save_pretrained(tmp_path / "model")
    lines = ["\ufeffText,Category", *["3 4 5,None", "", "7 8,déjà vu"] * 30]
    (tmp_path / "rows.csv").write_bytes("\r\n".join(lines).encode())
    flags = ["--model_name_or_path", tmp_path / "model", "--train_file", tmp_path / "rows.csv", "--learning_rate", 0.02]
    _, metrics = run_script(run_text_classification, tmp_path, *flags, "--budget", 0.7)
    assert metrics["eval_accuracy"] == 1 and metrics["dihcl/cost"] == pytest.approx(0.7, abs=0.03)
    actual = hf.pipeline("text-classification", str(tmp_path / "out"))(["3 4 5", "7 8"])
    assert [item["label"] for item in actual] == ["None", "déjà vu"]


def test_causal_lm_learns_a_repeated_line(tmp_path):
    build_gpt2(initializer_range=0.02).save_pretrained(tmp_path / "model")
    build_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "book.txt").write_text("3 4 5 6 7\n" * 300)
    flags = ["--model_name_or_path", tmp_path / "model", "--train_file", tmp_path / "book.txt", "--block_size", 8]
    _, metrics = run_script(run_causal_lm, tmp_path, *flags, "--learning_rate", 0.02)
    assert metrics["eval_loss"] < 0.2 and metrics["dihcl/visits_saved"] > 0
    generated = hf.pipeline("text-generation", str(tmp_path / "out"))("3 4", max_new_tokens=3, do_sample=False)
    assert generated[0]["generated_text"].replace(" ", "") == "34567"


def test_repeat_copy_labels_repeat_input_vectors():
    batch = run_repeat_copy.RepeatCopy(2, 3, run_repeat_copy.CopyArguments(size=4, bits=2), 5, 0).__getitems__([1])
    inputs, labels = batch["inputs_embeds"][0].tolist(), batch["labels"][0].tolist()
    assert inputs[2:] == [[0, 0, 1, 0.75], *[[0] * 4] * 7]
    assert labels == [*[[-100] * 3] * 3, *[[*row[:2], 0] for row in inputs[:2]] * 3, [0, 0, 1]]


def test_repeat_copy_converges(tmp_path):
    _, metrics = run_script(run_repeat_copy, tmp_path, "--size", 2, "--hidden_size", 32, "--max_steps", 800)
    assert metrics["eval_2 x 2_bit_error"] < 0.1


def test_ngram_text_matches_nltk_kneser_ney():
    text = "in the beginning was the word, and the word was with the world. " * 2
    reference_model = KneserNeyInterpolated(3, 0.75)
    reference_model.fit([everygrams(text, max_len=3)], text)
    generated_text = run_ngrams.NgramModels(text).generate_text(2, 60_000, random.Random(0))
    for context in (" w", "th", "or"):
        following = Counter(
            generated_text[i + 2] for i in range(len(generated_text) - 2) if generated_text.startswith(context, i)
        )
        for character in set(text):
            assert following[character] / following.total() == pytest.approx(
                reference_model.score(character, tuple(context)), abs=0.03
            )


def test_higher_order_ngram_text_has_lower_loss(tmp_path):
    (tmp_path / "text.txt").write_text("Ge1:1 In the beginning God created the heaven and the earth.\n" * 9)
    sizes = ["--task_characters", 2000, "--row_characters", 20, "--hidden_size", 32, "--max_steps", 100]
    _, metrics = run_script(run_ngrams, tmp_path, "--text_file", tmp_path / "text.txt", *sizes)
    assert metrics["eval_10-gram_loss"] < metrics["eval_1-gram_loss"] < metrics["eval_0-gram_loss"]


def test_babi_stories_restart_and_tasks_are_counted(tmp_path):
    story = "1 Mary went to the {0}.\n2 Where is Mary? \t{0}\t1\n"
    for name in ("qa1_a_train", "qa1_a_test", "qa10_b_train", "qa10_b_test"):
        (tmp_path / f"{name}.txt").write_text(story.format("garden") + story.format("office"))
    actual = run_babi.read_questions(tmp_path / "qa1_a_test.txt", 48)
    assert actual[1] == (["mary", "went", "to", "the", "office", ".", "where", "is", "mary", "?"], "office")
    _, metrics = run_script(run_babi, tmp_path, "--babi_dir", tmp_path, "--hidden_size", 16, "--max_steps", 100)
    assert run_babi.count_completed_tasks(metrics) == 2


def test_source_mix_minimises_target_task_loss(tmp_path):
    build_gpt2(initializer_range=0.02).save_pretrained(tmp_path / "model")
    build_tokenizer().save_pretrained(tmp_path / "model")
    for name, line in {"up": "3 4 5 6 7\n", "other": "9 8\n"}.items():
        (tmp_path / f"{name}.txt").write_text(line * 200)
    flags = ["--sources", tmp_path / "up.txt", tmp_path / "other.txt", "--target_task", "up", "--block_size", 8]
    flags += ["--model_name_or_path", tmp_path / "model", "--learning_rate", 0.02, "--max_steps", 100]
    trainer, metrics = run_script(run_source_mix, tmp_path, *flags)
    assert metrics["eval_loss"] == metrics["eval_up_loss"] < 0.3 and list(trainer.syllabus()) == ["up", "other"]
