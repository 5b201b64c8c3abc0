"""Classification of images."""

import math
from typing import Any

import torch
from datasets import Dataset
from transformers import default_data_collator

from hf_dihcl.data.image_decoding import decode_to_pixels, downscale_images, estimate_image_size
from hf_dihcl.data.training_data import TrainingData
from hf_dihcl.pipelines import image_inputs as inputs
from hf_dihcl.pipelines.arguments import ModelArguments
from hf_dihcl.pipelines.image_models import ImageModel
from hf_dihcl.pipelines.job import Job
from hf_dihcl.pipelines.label_order import adopt_label_order
from hf_dihcl.pipelines.metrics import ClassAccuracy

# Processors resize an evaluation image so that the central crop is this fraction of its shorter side, or more.
MIN_EVALUATION_CROP = 0.875


def prepare_image_job(data: TrainingData, args: ModelArguments) -> Job:
    """Decode the images of `data`, leave out the unreadable ones, and describe the classifier for the rest."""
    image_model = ImageModel(args.model_name_or_path, args.from_scratch, args.image_size, estimate_image_size(data))
    if not image_model.from_scratch:
        adopt_label_order(data, image_model.config)
    size, row_count = image_model.image_size, sum(map(data.count_rows, data.splits))
    is_in_memory = size <= inputs.MAX_DECODED_IMAGE_SIZE and row_count * size * size * 3 <= inputs.MAX_DECODED_BYTES
    datasets: dict[str, Any] = {}
    if is_in_memory:
        decode_to_pixels(data, size)
        for split, rows in data.splits.items():
            datasets[split] = inputs.DecodedImages(rows.pop("image"), rows["label"], size)
    else:
        # At this size, the smallest random crop still has about as many pixels as the model's input.
        min_size = math.ceil(size / min(math.sqrt(args.min_crop_area), MIN_EVALUATION_CROP))
        downscale_images(data, min_size, torch.get_num_threads())
        for split, rows in data.splits.items():
            datasets[split] = Dataset.from_dict({"position": range(len(rows["label"])), "labels": rows["label"]})
            datasets[split].set_transform(
                inputs.RandomCrop(rows["image"], size, args.min_crop_area)
                if split == "train"
                else inputs.EvaluationTransform(rows["image"], image_model.processor)
            )

    def build_model() -> Any:
        model = image_model.build_model(data.class_names)
        transform = inputs.BatchTransform(image_model.mean, image_model.std, args.max_shift * is_in_memory, args.mirror)
        model.register_forward_pre_hook(transform, with_kwargs=True)
        return model.to(memory_format=torch.channels_last)

    trainer_kwargs = {
        "processing_class": image_model.processor,
        "data_collator": inputs.collate_identity if is_in_memory else default_data_collator,
        "compute_metrics": ClassAccuracy.compute_metrics,
    }
    return Job(data, datasets, build_model, trainer_kwargs)
