"""From the rows of any task to its job."""

import os
from typing import Any

from transformers import TrainingArguments

from hf_dihcl.data.arguments import LABELLED_TEXT_TASKS, DataArguments, Task
from hf_dihcl.data.training_data import TrainingData
from hf_dihcl.pipelines.arguments import ModelArguments
from hf_dihcl.pipelines.job import Job
lazy from hf_dihcl.pipelines.image import prepare_image_job
lazy from hf_dihcl.pipelines.language_model import prepare_language_model_job, tokenize_blocks
lazy from hf_dihcl.pipelines.text import prepare_text_job

MAX_WORKER_COUNT = 8


def get_loader_defaults(task: Task) -> dict[str, Any]:
    """Return the defaults of `TrainingArguments` that the pipeline of `task` relies on."""
    if task == Task.IMAGE_CLASSIFICATION:
        return {"remove_unused_columns": False, "dataloader_num_workers": -1}  # resolved by `prepare_job`
    return {} if task == Task.CAUSAL_LM else {"train_sampling_strategy": "group_by_length"}


def prepare_job(
    data: TrainingData,
    data_args: DataArguments,
    model_args: ModelArguments,
    args: TrainingArguments,
    needs_validation: bool = False,
) -> Job:
    """Hold out rows of `data`, and turn all its splits into model inputs.

    Args:
        data: The result of `load_training_data`. It is modified.
        data_args: The fraction to hold out, and the limits on rows.
        model_args: The model and its inputs.
        args: The run's arguments. A negative `dataloader_num_workers` is replaced with a count that suits the job.
        needs_validation: Whether to make a validation split even if the run does not evaluate while it trains.
    """
    if data.task == Task.CAUSAL_LM:
        tokenize_blocks(data, model_args)
    data.hold_out(data_args, needs_validation or args.eval_strategy != "no")
    if data.task == Task.IMAGE_CLASSIFICATION:
        job = prepare_image_job(data, model_args)
    else:
        job = (prepare_text_job if data.task in LABELLED_TEXT_TASKS else prepare_language_model_job)(data, model_args)
    if data.id_column:
        job.datasets["train"] = job.datasets["train"].add_column(data.id_column, data.splits["train"]["id"])
    if args.dataloader_num_workers < 0:
        # Only images that are not in memory are worth a worker, and on a CPU the model needs the cores more.
        needs_workers = "image" in data.splits["train"] and args.device.type != "cpu"
        args.dataloader_num_workers = min(MAX_WORKER_COUNT, (os.process_cpu_count() or 1) // 2) * needs_workers
        args.dataloader_persistent_workers |= args.dataloader_num_workers > 0
    return job
