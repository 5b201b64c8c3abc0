"""What a task's pipeline prepares once, for any number of runs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainingArguments, set_seed

from hf_dihcl.data.arguments import Task
from hf_dihcl.data.training_data import TrainingData
from hf_dihcl.trainers.dihcl_config import DIHCLConfig
from hf_dihcl.trainers.dihcl_trainer import DIHCLTrainer
from hf_dihcl.trainers.syllabus_config import SyllabusConfig
from hf_dihcl.trainers.syllabus_trainer import SyllabusMixin

logger = logging.getLogger("hf_dihcl")

TASK_COLUMN = "_dihcl_task"


class MixtureTrainer(SyllabusMixin, DIHCLTrainer):
    """Trains on several named sources."""


def build_trainer(config: DIHCLConfig | None, **kwargs: Any) -> Trainer:
    """Return a `DIHCLTrainer` with `config`, or a `Trainer` if it is None. `kwargs` go to the constructor."""
    if "syllabus_config" in kwargs:
        return MixtureTrainer(**kwargs, dihcl_config=config)
    return Trainer(**kwargs) if config is None else DIHCLTrainer(**kwargs, dihcl_config=config)


@dataclass
class Job:
    """Model inputs, and the means to train on them.

    Attributes:
        data: The rows behind `datasets`, in the same order.
        datasets: The model's inputs for each split of `data`.
        build_model: Returns a new model.
        trainer_kwargs: The processor, collator and metrics, as `Trainer` takes them.
    """

    data: TrainingData
    datasets: dict[str, Any]
    build_model: Callable[[], Any]
    trainer_kwargs: dict[str, Any]

    def build_trainer(
        self, args: TrainingArguments, config: DIHCLConfig | None, syllabus_config: SyllabusConfig | None = None
    ) -> Trainer:
        """Return a trainer with a new model. It gets the test split only if it will not evaluate while it trains."""
        eval_dataset = self.datasets.get("validation")
        if eval_dataset is None and args.eval_strategy == "no":
            eval_dataset = self.datasets.get("test")
        set_seed(args.seed)
        datasets = {"train_dataset": self.datasets["train"], "eval_dataset": eval_dataset}
        if syllabus_config is not None:
            if syllabus_config.task_column is not None:
                raise ValueError(f"--task_column {syllabus_config.task_column} cannot be set: each DATA is a task.")
            row_tasks = self.data.get_row_tasks()
            if empty_names := set(self.data.task_names) - set(row_tasks):
                raise ValueError(f"The source {min(empty_names)!r} has no rows or blocks left to train on.")
            datasets["train_dataset"] = self.datasets["train"].add_column(TASK_COLUMN, row_tasks)
            datasets["syllabus_config"] = replace(syllabus_config, task_column=TASK_COLUMN)
        model = self.build_model()
        if args.n_gpu > 1 and hasattr(model, "timm_model"):
            logger.warning("A timm model cannot run under DataParallel, so one GPU is used. For all, use torchrun.")
            args._n_gpu = 1
        return build_trainer(config, model=model, args=args, **datasets, **self.trainer_kwargs)

    def get_evaluation_datasets(self) -> dict[str, Any]:
        """Return the held-out datasets by the prefix of their metrics."""
        prefixes = {"validation": "eval", "test": "test"}
        return {prefix: self.datasets[name] for name, prefix in prefixes.items() if name in self.datasets}

    def get_card_kwargs(self) -> dict[str, str]:
        """Return the arguments of the model card. It names a Hub dataset, but never a path."""
        task, location = self.data.task, self.data.sources[0].location
        pipeline_task = "text-classification" if "label" in self.data.columns else "text-generation"
        tasks = task.value if task == Task.IMAGE_CLASSIFICATION else pipeline_task
        is_named = not (Path(location).is_absolute() or self.data.task_names)
        return {"tasks": tasks, "dataset": location} if is_named else {"tasks": tasks}
