"""Resolve the defaults of a `SyllabusConfig` for one trainer's tasks and set-up."""

import logging
from typing import Any

import numpy as np

from hf_dihcl.checkpoint.fingerprint import is_stream
from hf_dihcl.syllabus.prior import apply_temperature, compute_default_prior
from hf_dihcl.syllabus.scheduler import SchedulerSettings
from hf_dihcl.syllabus.signals import MIXTURE_SIGNALS
from hf_dihcl.trainers.model_profile import is_model_sharded
from hf_dihcl.utils.state import StateDict

logger = logging.getLogger("hf_dihcl")


def build_scheduler_settings(trainer: Any, visit_count: int, stored: StateDict | None) -> SchedulerSettings:
    """Return the settings of a run over `visit_count` rows. With `signal` unset, a resumed run keeps its signal."""
    config, tasks = trainer.syllabus_config, trainer._get_tasks()
    signal_name = config.signal or "held_out"
    if config.signal is None and (config.target_task is not None or trainer.target_dataset is not None):
        signal_name = "tpg" if is_model_sharded(trainer) else "alignment"
    if config.signal is None and stored and stored["scheduler"]["settings"]["signal_name"] != signal_name:
        default_name, signal_name = signal_name, stored["scheduler"]["settings"]["signal_name"]
        if trainer.is_world_process_zero():
            logger.warning(f"The run continues with its checkpoint's signal={signal_name!r}, not {default_name!r}.")
    row_counts = np.array([np.inf if is_stream(dataset) else len(dataset) for dataset in tasks.values()])
    prior = None
    if config.task_prior is not None:
        weights = config.get_prior_weights() or dict.fromkeys(tasks, 1)
        values = row_counts if config.task_prior == "proportional" else np.array([weights[x] for x in tasks], float)
        prior = apply_temperature(values, config.prior_temperature)
    elif signal_name in MIXTURE_SIGNALS:
        prior = compute_default_prior(row_counts, visit_count)
    return SchedulerSettings(
        tasks=list(tasks),
        signal_name=signal_name,
        target_task=config.target_task,
        score_every=config.score_every,
        step_size=config.step_size,
        exploration=config.exploration,
        bonus=config.bonus,
        prior=None if prior is None else prior.tolist(),
        min_probability=config.min_task_probability,
    )
