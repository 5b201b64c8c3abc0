"""The model and hyperparameters that `hf-dihcl train` starts from, for each task."""

import math
from typing import Any

from hf_dihcl.data.arguments import LABELLED_TEXT_TASKS, Task
from hf_dihcl.data.training_data import TrainingData
from hf_dihcl.pipelines.preparation import get_loader_defaults
lazy from hf_dihcl.data.image_decoding import estimate_image_size
lazy from hf_dihcl.pipelines.image_inputs import MAX_DECODED_IMAGE_SIZE
lazy from hf_dihcl.pipelines.image_models import is_timm_architecture

TEXT = {
    "model_name_or_path": "sentence-transformers/all-MiniLM-L6-v2",
    "learning_rate": 3e-4,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "num_train_epochs": 4,
    "max_seq_length": 256,
}
LANGUAGE_MODEL = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M",
    "learning_rate": 2e-4,
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 8,
    "num_train_epochs": 2,
    "max_seq_length": 1024,
    "block_size": 512,
}
PHOTOS = {
    "model_name_or_path": "timm/resnet18.a1_in1k",
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 32,
    "num_train_epochs": 5,
    "min_crop_area": 0.35,
}
IMAGES_FROM_SCRATCH = {
    "model_name_or_path": "dihcl_convnet",
    "learning_rate": 0.1,
    "per_device_train_batch_size": 128,
    "per_device_eval_batch_size": 256,
    "num_train_epochs": 16,
    "optim": "sgd",
    "optim_args": "momentum=0.9,nesterov=true",
    "warmup_steps": 0.2,
    "weight_decay": 5e-4,
    "max_grad_norm": 0,
    "max_shift": 1,
}
# The default models are small, and larger ones diverge at their learning rates.
OTHER_MODEL_LEARNING_RATE = 5e-5
MIN_ROW_COUNT_FROM_SCRATCH = 5000
# A new head needs this many steps, so a small labelled dataset gets more epochs.
MIN_STEP_COUNT, MAX_EPOCH_COUNT = 150, 20


def get_task_defaults(data: TrainingData, flags: Any) -> dict[str, Any]:
    """Return defaults for `ModelArguments` and `TrainingArguments`, given the user's parsed `flags`."""
    name, row_count = flags.model_name_or_path, min(data.count_rows("train"), flags.max_train_samples or math.inf)
    preset: dict[str, Any] = TEXT if data.task in LABELLED_TEXT_TASKS else LANGUAGE_MODEL
    if data.task == Task.IMAGE_CLASSIFICATION:
        suits_scratch = row_count >= MIN_ROW_COUNT_FROM_SCRATCH and estimate_image_size(data) <= MAX_DECODED_IMAGE_SIZE
        from_scratch = flags.from_scratch or (is_timm_architecture(name) if name else suits_scratch)
        preset = IMAGES_FROM_SCRATCH if from_scratch else PHOTOS
    # Mirroring would change the class of a digit, a letter or an arrow.
    defaults = {"warmup_steps": 0.1, "disable_tqdm": False, "mirror": False, **get_loader_defaults(data.task), **preset}
    if preset is not IMAGES_FROM_SCRATCH and name not in (None, preset["model_name_or_path"]):
        defaults["learning_rate"] = OTHER_MODEL_LEARNING_RATE
    if "label" in data.columns:
        epoch_count = math.ceil(MIN_STEP_COUNT * preset["per_device_train_batch_size"] / row_count)
        defaults["num_train_epochs"] = max(preset["num_train_epochs"], min(epoch_count, MAX_EPOCH_COUNT))
    return defaults
