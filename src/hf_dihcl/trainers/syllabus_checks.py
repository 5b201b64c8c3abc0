"""Reject, before the first step, the set-ups that SyllabusTrainer does not support."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from hf_dihcl.checkpoint.fingerprint import is_stream
from hf_dihcl.syllabus.signals import SIGNALS
from hf_dihcl.trainers.model_profile import is_model_sharded
from hf_dihcl.utils.random_state import preserve_random_state

TARGET_SIGNALS = ("alignment", "tpg")


def check_setup(trainer: Any) -> None:
    """Raise `ValueError` if the tasks, arguments or distributed backend of `trainer` are unsupported."""
    tasks, config, args = trainer._get_tasks(), trainer.syllabus_config, trainer.args
    if tasks is None:
        return
    check_tasks(tasks)
    has_target_dataset = trainer.target_dataset is not None
    if config.target_task is not None and config.target_task not in tasks:
        raise ValueError(f"target_task={config.target_task!r} is none of the tasks, which are {list(tasks)}.")
    if config.target_task is not None and has_target_dataset:
        raise ValueError(f"target_task={config.target_task!r} and target_dataset each give a target. Set only one.")
    if config.signal in TARGET_SIGNALS and config.target_task is None and not has_target_dataset:
        raise ValueError(f"signal={config.signal!r} needs a target_task or a target_dataset, but both are None.")
    if config.signal == "held_out" and has_target_dataset:
        raise ValueError("signal='held_out' would ignore target_dataset. Leave signal unset.")
    for name, dataset in tasks.items():
        if is_stream(dataset) and args.max_steps <= 0:
            raise ValueError(
                f"Task {name!r} is a stream, so an epoch has no length, and max_steps is unset. Set max_steps."
            )
    if has_target_dataset:
        _check_rows("target_dataset", trainer.target_dataset)
    if (weights := config.get_prior_weights()) is not None and weights.keys() != tasks.keys():
        raise ValueError(f"task_prior must have a weight for each of the tasks {list(tasks)}, not for {list(weights)}.")
    if config.task_prior == "proportional" and any(map(is_stream, tasks.values())):
        raise ValueError("task_prior='proportional' needs each task's size, but a stream has none. Pass a dict.")
    if (config.min_task_probability or 0) * len(tasks) > 1 + 1e-9:
        raise ValueError(f"min_task_probability={config.min_task_probability} is above 1 / {len(tasks)} tasks.")
    signal = SIGNALS.get(config.signal)
    if (config.signal == "alignment" or (signal and signal.scored_rows is None)) and is_model_sharded(trainer):
        alternatives = ", ".join(["held_out", *(name for name, each in SIGNALS.items() if each.scored_rows)])
        raise ValueError(
            f"signal={config.signal!r} reads whole weights or gradients, which FSDP, DeepSpeed and tensor parallelism "
            f"shard. Leave it unset, or use {alternatives}."
        )


def check_tasks(tasks: Any) -> None:
    """Raise `ValueError` unless `tasks` is a dict of datasets that have rows, with names as keys."""
    if not isinstance(tasks, Mapping) or not tasks or not all(isinstance(name, str) for name in tasks):
        actual = f"one with the keys {list(tasks)}" if isinstance(tasks, Mapping) else f"a {type(tasks).__name__}"
        raise ValueError(
            f'train_dataset must be a dict of named tasks, such as {{"news": rows, "code": more_rows}}, not {actual}. '
            "For one dataset, set SyllabusConfig.task_column."
        )
    for name, dataset in tasks.items():
        _check_rows(f"Task {name!r}", dataset)


def _check_rows(name: str, dataset: Any) -> None:
    if isinstance(dataset, Iterator):
        raise ValueError(f"{name} can be read only once. Pass an IterableDataset, which can start again.")
    with preserve_random_state():
        if not len(list(islice(dataset, 1)) if is_stream(dataset) else dataset):
            raise ValueError(f"{name} has no rows.")
