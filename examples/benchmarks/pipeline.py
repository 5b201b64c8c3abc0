"""`hf-dihcl train` against the input pipelines of transformers' example scripts, with the same model and rows."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from transformers import Trainer, default_data_collator, set_seed

from hf_dihcl.cli.job_flags import build_flag_parser, read_job_data
from hf_dihcl.cli.terminal import configure_terminal, show_only_progress
from hf_dihcl.data.image_decoding import estimate_image_size
from hf_dihcl.data.sources import DatasetImage
from hf_dihcl.pipelines.comparison import measure_run
from hf_dihcl.pipelines.defaults import get_task_defaults
from hf_dihcl.pipelines.image_inputs import MAX_DECODED_IMAGE_SIZE
from hf_dihcl.pipelines.image_models import ImageModel
from hf_dihcl.pipelines.metrics import ClassAccuracy
from hf_dihcl.pipelines.preparation import prepare_job

from .harness import ResultStore, build_flags, print_table

WORKLOADS = {
    "small_images": build_flags(max_train_samples=20_000, num_train_epochs=8),
    "photos": build_flags(num_train_epochs=4, per_device_train_batch_size=8, train_val_split=0.33),
    "text": build_flags(label_column_name="domain", max_train_samples=256, max_eval_samples=200, num_train_epochs=2)
    + build_flags(per_device_train_batch_size=16, max_seq_length=128),
}
REFERENCE, UNPADDED, PLAIN, SWAP = "example script", "example script, dynamic padding", "Trainer", "DIHCLTrainer"
PHOTO_SIZE, PHOTO_CLASS_IDS, PHOTOS_PER_CLASS = (4032, 3024), (0, 1, 6), 12


def write_photos(cifar10: str, directory: Path) -> None:
    """Enlarge CIFAR-10 images to a phone's 12 million pixels, with sensor noise so that they compress like photos."""
    rows = datasets.load_dataset(cifar10, split="test")
    labels = np.array(rows["label"])
    noise = Image.merge("RGB", [Image.effect_noise(PHOTO_SIZE, 64) for _ in range(3)])
    for class_id in PHOTO_CLASS_IDS:
        (class_directory := directory / rows.features["label"].names[class_id]).mkdir(parents=True)
        for index in np.flatnonzero(labels == class_id)[:PHOTOS_PER_CLASS].tolist():
            photo = Image.blend(rows[index]["img"].resize(PHOTO_SIZE, Image.Resampling.BILINEAR), noise, 0.1)
            photo.save(class_directory / f"{index}.jpg", quality=90)


def build_reference_image_trainer(data, model_args, args):
    """Decode, augment and normalise each image on each visit, as run_image_classification.py does."""
    image_model = ImageModel(model_args.model_name_or_path, False, None, estimate_image_size(data))
    size = image_model.image_size
    crop = transforms.RandomResizedCrop(size, scale=(model_args.min_crop_area, 1))
    if size <= MAX_DECODED_IMAGE_SIZE:
        crop = transforms.RandomCrop(size, padding=model_args.max_shift)
    steps = [transforms.ToTensor(), transforms.Normalize(image_model.mean, image_model.std)]
    train_transform = transforms.Compose([crop, transforms.RandomHorizontalFlip(), *steps])

    def transform_rows(rows, is_training):
        images = [image.convert("RGB") for image in rows["image"]]
        pixels = list(map(train_transform, images)) if is_training else image_model.processor(images)["pixel_values"]
        return {"pixel_values": pixels, "labels": rows["label"]}

    def build_dataset(split):
        rows = data.splits[split]
        images = [image.read() if isinstance(image, DatasetImage) else image for image in rows["image"]]
        dataset = datasets.Dataset.from_dict({"image": images, "label": rows["label"]})
        transform = partial(transform_rows, is_training=split == "train")
        return dataset.cast_column("image", datasets.Image()).with_transform(transform)

    args.dataloader_num_workers = 0
    train, held_out = map(build_dataset, list(data.splits)[:2])
    set_seed(args.seed)
    model = image_model.build_model(data.class_names)
    return Trainer(model, args, default_data_collator, train, held_out, compute_metrics=ClassAccuracy.compute_metrics)


def build_trainer(contender, flags):
    data, parser = read_job_data(flags), build_flag_parser("pipeline", flags)
    data_args, model_args, args, config = parser.parse_dataclasses(get_task_defaults(data, parser.flags))
    if contender == REFERENCE and "image" in data.columns:
        data.hold_out(data_args, needs_validation=False)
        return build_reference_image_trainer(data, model_args, args)
    job = prepare_job(data, data_args, model_args, args)
    if contender in (REFERENCE, UNPADDED):
        args.train_sampling_strategy = "random"
    if contender == REFERENCE:  # run_classification.py pads to max_seq_length by default. Evaluation is not timed.
        pad = partial(
            job.trainer_kwargs["processing_class"],
            padding="max_length",
            truncation=True,
            max_length=model_args.max_seq_length,
        )
        job.datasets["train"] = job.datasets["train"].map(pad, batched=True, input_columns="text")
    return job.build_trainer(args, config if contender == SWAP else None)


def measure_contender(contender, flags):
    """Return the CPU seconds from reading the data to the end of training, and the held-out metrics."""
    start_time = time.process_time()
    trainer = show_only_progress(build_trainer(contender, flags))
    preparation_seconds = time.process_time() - start_time
    result = measure_run(trainer)
    return {
        "preparation_cpu_seconds": round(preparation_seconds, 2),
        "cpu_seconds": round(preparation_seconds + result.cpu_seconds, 2),
        **{name: result.eval_metrics[name] for name in ("accuracy", "loss")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data", help="Fashion-MNIST, a directory for the photos, or CLINC150.")
    parser.add_argument("--cifar10", default="uoft-cs/cifar10", help="What the photos are made from, if missing.")
    args = parser.parse_args()
    if args.workload == "photos" and not Path(args.data).exists():
        write_photos(args.cifar10, Path(args.data))
    torch.set_num_threads(1)
    results, runs = ResultStore("pipeline"), {}
    with tempfile.TemporaryDirectory() as directory, configure_terminal():
        flags = build_flags(dataset_name=args.data, output_dir=directory, save_strategy="no", disable_tqdm=True)
        flags += WORKLOADS[args.workload]
        measure_contender(SWAP, flags + build_flags(max_train_samples=2, max_eval_samples=2, max_steps=2))  # warm-up
        for contender in [REFERENCE, *[UNPADDED] * (args.workload == "text"), PLAIN, SWAP]:
            measure = partial(measure_contender, contender, flags)
            runs[contender] = results.get_or_measure(measure, workload=args.workload, contender=contender)
    print_table(
        ["Pipeline", "CPU seconds", "Speed-up", "Accuracy", "Held-out loss"],
        [
            [name, f"{run['cpu_seconds']:.1f}", f"{runs[REFERENCE]['cpu_seconds'] / run['cpu_seconds']:.2f}x"]
            + [f"{100 * run['accuracy']:.1f}", f"{run['loss']:.3f}"]
            for name, run in runs.items()
        ],
    )


if __name__ == "__main__":
    main()
