"""The figures of a SyllabusTrainer run."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from hf_dihcl.report.figures import COLOURS, create_panels
from hf_dihcl.report.run import RunSource, SyllabusRun, resolve_run
from hf_dihcl.report.text import format_tick_label

MAX_TICK_COUNT = 26
MAX_NAMED_LINE_COUNT = 10


def plot_syllabus(run: RunSource) -> Figure:
    """Plot each task's probability against the step, and its fraction of all steps.

    Args:
        run: An output directory or a checkpoint.

    Returns:
        A figure with a heat map and a bar chart.

    Raises:
        ValueError: `run` is a run of `DIHCLTrainer`.
    """
    run = resolve_run(run, SyllabusRun)
    task_count = len(run.task_names)
    labels = ("Step", "Probability of each task"), ("", "Share of the steps")
    figure, (policy_axis, step_axis) = create_panels(
        *labels, height=1.5 + 0.2 * min(task_count, MAX_TICK_COUNT), sharey=True, width_ratios=[3, 1]
    )
    task_boundaries = np.arange(task_count + 1) - 0.5
    image = policy_axis.pcolormesh(
        run.interval_boundaries, task_boundaries, run.mean_policies.T, vmin=0, cmap="Blues", rasterized=True
    )
    figure.colorbar(image, ax=policy_axis, pad=0.01)
    step_axis.barh(range(task_count), run.task_steps / max(run.step, 1), color=COLOURS["easy"])
    step_axis.xaxis.set_major_formatter(PercentFormatter(1))
    ticks = range(0, task_count, -(-task_count // MAX_TICK_COUNT))
    policy_axis.set_yticks(ticks, [format_tick_label(run.task_names[index]) for index in ticks], parse_math=False)
    policy_axis.set_ylim(task_count - 0.5, -0.5)
    return figure


def plot_task_losses(run: RunSource) -> Figure:
    """Plot each task's held-out loss against the step.

    Args:
        run: An output directory or a checkpoint.

    Returns:
        A figure with one line for each task that had held-out rows. The first few are named.

    Raises:
        ValueError: `run` is a run of `DIHCLTrainer`.
    """
    run = resolve_run(run, SyllabusRun)
    figure, (axis,) = create_panels(("Step", "Held-out loss"), height=3.2)
    indices = np.flatnonzero(np.isfinite(run.held_out_losses).any(0))
    lines = axis.plot(run.measured_steps, run.held_out_losses[:, indices], marker=".")
    for line in lines[MAX_NAMED_LINE_COUNT:]:
        line.set(color="lightgray", zorder=1)
    names = [format_tick_label(run.task_names[index]) for index in indices[:MAX_NAMED_LINE_COUNT]]
    legend = axis.legend(lines[:MAX_NAMED_LINE_COUNT], names, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
