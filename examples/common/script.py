"""The steps that the example scripts share: parse the arguments, prepare the job, and run it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace

from transformers import Trainer, TrainingArguments

from hf_dihcl import DIHCLConfig
from hf_dihcl.data.arguments import DataArguments, Task
from hf_dihcl.data.loading import load_training_data
from hf_dihcl.pipelines.arguments import FlagParser, ModelArguments
from hf_dihcl.pipelines.job import Job
from hf_dihcl.pipelines.preparation import get_loader_defaults, prepare_job
from hf_dihcl.pipelines.training import run_job


@dataclass
class MethodArguments:
    plain: bool = field(default=False, metadata={"help": "Train with the plain Trainer, for comparison."})
    paper: bool = field(default=False, metadata={"help": "Start from DIHCLConfig.paper's settings."})


@dataclass
class Script:
    """An example script.

    Attributes:
        tasks: The tasks that it infers from the data.
        defaults: Default values by field name.
    """

    tasks: Collection[Task]
    defaults: dict

    def prepare_run(self, argv: list[str] | None = None) -> tuple[Job, Trainer]:
        """Return the job and the trainer that `argv` configures."""
        parser = FlagParser([DataArguments, ModelArguments, MethodArguments, TrainingArguments, DIHCLConfig], argv)
        flags = parser.flags
        data_args = DataArguments(**{each.name: getattr(flags, each.name) for each in fields(DataArguments)})
        data = load_training_data(data_args, self.tasks, flags.id_column)
        defaults = get_loader_defaults(data.task) | self.defaults
        if flags.paper:
            defaults |= vars(DIHCLConfig.paper(flags.selection, flags.hardness, diversity=flags.diversity))
        _, model_args, method_args, args, config = parser.parse_dataclasses(defaults)
        if config.episodes and config.episodes[-1] != args.num_train_epochs:
            config = scale_episodes(config, math.ceil(args.num_train_epochs))
        job = prepare_job(data, data_args, model_args, args)
        return job, job.build_trainer(args, None if method_args.plain else config)

    def prepare_trainer(self, argv: list[str] | None = None) -> tuple[Trainer, dict]:
        """Return the trainer that `argv` configures, and the keyword arguments of its model card."""
        job, trainer = self.prepare_run(argv)
        return trainer, job.get_card_kwargs()

    def run(self, argv: list[str] | None = None) -> dict[str, float]:
        """Print what was read, then train, evaluate and save."""
        job, trainer = self.prepare_run(argv)
        for heading, line in job.data.summarize():
            trainer.accelerator.print(f"{heading:<10}{line}")
        return run_job(job, trainer)


def scale_episodes(config: DIHCLConfig, epoch_count: int) -> DIHCLConfig:
    """Return `config` with `episodes` and `warm_epochs` scaled to `epoch_count`. An episode has at least one epoch."""
    scale, end_epochs = epoch_count / config.episodes[-1], [0]
    for end in config.episodes:
        end_epochs.append(min(max(round(end * scale), end_epochs[-1] + 1), epoch_count))
    warm_epochs = config.warm_epochs and max(1, round(config.warm_epochs * min(scale, 1)))
    return replace(config, episodes=sorted(set(end_epochs[1:])), warm_epochs=warm_epochs)
