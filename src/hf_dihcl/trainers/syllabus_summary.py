"""Describe a syllabus, for the log and for the model card."""

import math

from hf_dihcl.syllabus.scheduler import TaskScheduler
from hf_dihcl.syllabus.signals import MIXTURE_SIGNALS
from hf_dihcl.trainers.model_card import format_list, format_literal
from hf_dihcl.trainers.syllabus_config import SyllabusConfig
from hf_dihcl.trainers.syllabus_run import SyllabusRun
from hf_dihcl.utils.fields import get_changed_fields


def get_task_metrics(run: SyllabusRun) -> dict[str, float]:
    """Return each task's probability, its epochs and its latest held-out loss, as far as they are known."""
    scheduler = run.scheduler
    columns = {"syllabus": scheduler.get_policy(), "syllabus_epochs": run.get_epochs()}
    if scheduler.held_out and len(scheduler.held_out.losses):
        columns["syllabus_loss"] = scheduler.held_out.losses[-1]
    return {
        f"{prefix}/{task}": value
        for prefix, values in columns.items()
        for task, value in zip(scheduler.tasks, values.tolist(), strict=True)
        if math.isfinite(value)
    }


def format_card_section(config: SyllabusConfig, scheduler: TaskScheduler) -> list[str]:
    """Return the paragraphs of the model card's section."""
    signal_name, step_counts = scheduler.settings.signal_name, scheduler.state.step_counts.round().astype(int).tolist()
    method = (
        "by Automated Curriculum Learning (Graves et al., ICML 2017): a bandit chose each step's task by its learning "
        "progress."
    )
    if signal_name in MIXTURE_SIGNALS:
        method = (
            "on a mixture of tasks" + " that followed their progress on held-out rows" * bool(scheduler.held_out) + "."
        )
    settings = get_changed_fields(config) | {"signal": signal_name}
    return [
        f"Trained with hf-dihcl, {method}",
        format_list(settings),
        f"Of {scheduler.state.step:,} steps, the tasks took:",
        format_list(dict(zip(map(format_literal, scheduler.tasks), step_counts, strict=True))),
    ]
