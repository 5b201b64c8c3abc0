"""The report's figures. Each function takes a run's directory and returns a matplotlib `Figure`."""

from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hf_dihcl.report.run import HardnessRun, RunSource, resolve_run
from hf_dihcl.report.text import format_tick_label
from hf_dihcl.scores.label_issues import ISSUE_NAMES, IssueType

COLOURS = {"hard": "#c8442f", "middle": "#8a8f98", "easy": "#2a6fb0"}
ISSUE_COLOURS = {
    IssueType.NONE: "#aeb6c2",
    IssueType.AMBIGUOUS: "#e0a030",
    IssueType.OUTLIER: "#7b4fb5",
    IssueType.DUPLICATE: "#2a6fb0",
    IssueType.LABEL: "#c8442f",
}
MAX_CLASS_COUNT = 30
MAX_POINT_COUNT = 10_000


def create_panels(*labels: tuple[str, str], height: float = 3.0, **options: Any) -> tuple[Figure, Any]:
    """Return a figure and its row of axes, one for each pair of x-axis label and title in `labels`."""
    figure = Figure(figsize=(10, height), layout="constrained")
    axes = figure.subplots(1, len(labels), squeeze=False, **options)[0]
    for axis, (x_label, title) in zip(axes, labels, strict=True):
        axis.set_xlabel(x_label)
        axis.set_title(title, loc="left", fontsize=11)
        axis.spines[["top", "right"]].set_visible(False)
        if x_label in ("Epoch", "Step"):
            axis.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    return figure, axes


def plot_schedule(run: RunSource) -> Figure:
    """Plot subset size and learning rate against the step.

    Args:
        run: An output directory or a checkpoint.

    Returns:
        A figure with one panel for each.

    Raises:
        ValueError: `run` is a run of `SyllabusTrainer`.
    """
    run = resolve_run(run, HardnessRun)
    figure, (size_axis, rate_axis) = create_panels(("Step", "Rows in the epoch's subset"), ("Step", "Learning rate"))
    size_axis.stairs(run.subset_sizes, run.epoch_boundaries, fill=True, color=COLOURS["easy"])
    rate_axis.plot(*run.learning_rates.T, color=COLOURS["easy"])
    rate_axis.set_ylim(bottom=0)
    return figure


def plot_data_map(run: RunSource) -> Figure:
    """Plot each row's confidence against its variability, by issue type (Swayamdipta et al., 2020).

    Args:
        run: An output directory or a checkpoint.

    Returns:
        A scatter plot of up to `MAX_POINT_COUNT` random rows of each issue type. The legend counts all rows.

    Raises:
        ValueError: `run` is a run of `SyllabusTrainer`, or recorded no probabilities, as in regression.
    """
    table, rng = resolve_run(run, HardnessRun).table, np.random.default_rng(0)
    if not (has_confidence := np.isfinite(table["confidence"])).any():
        raise ValueError("`run` must have recorded the probabilities of its labels, but `confidence` is all NaN.")
    figure, (axis,) = create_panels(("Variability", "Confidence in the label"), height=4.2)
    figure.set_figwidth(6.5)
    for issue_type, colour in ISSUE_COLOURS.items():
        if len(indices := np.flatnonzero(has_confidence & (table["issue_type"] == issue_type))):
            label = f"{ISSUE_NAMES[issue_type] or 'no issue'} ({len(indices):,})"
            indices = rng.permutation(indices)[:MAX_POINT_COUNT]
            points = table["variability"][indices], table["confidence"][indices]
            axis.scatter(*points, s=7, color=colour, alpha=0.7, linewidths=0, label=label, rasterized=True)
    axis.set_ylim(-0.02, 1.02)
    figure.legend(frameon=False, markerscale=2.5, loc="outside right upper")
    return figure


def plot_groups(run: RunSource) -> Figure:
    """Plot loss and flips of the rows whose early DIH was high, medium and low (the paper's Figure 1).

    Args:
        run: An output directory or a checkpoint.

    Returns:
        A figure with a loss panel and a flip panel.

    Raises:
        ValueError: `run` is a run of `SyllabusTrainer`.
    """
    run = resolve_run(run, HardnessRun)
    epochs, snapshots = run.snapshot_epochs, run.snapshots
    figure, (loss_axis, flip_axis) = create_panels(
        ("Epoch", "Latest loss: mean, and middle half"), ("Epoch", "Flips per visit")
    )
    for name, rows in run.get_groups().items():
        rows = rows[np.isfinite(snapshots["last_loss"][:, rows]).any(0)]
        if len(rows):
            loss = np.ma.masked_invalid(snapshots["last_loss"][:, rows])
            has_loss = loss.count(1) > 0
            loss_axis.plot(epochs, loss.mean(1), ".-", color=COLOURS[name], label=name)
            quartiles = np.nanquantile(loss.filled(np.nan)[has_loss], [0.25, 0.75], axis=1)
            loss_axis.fill_between(epochs[has_loss], *quartiles, color=COLOURS[name], alpha=0.15, linewidth=0)
            flip_counts, visit_counts = (np.diff(snapshots[column][:, rows].sum(1)) for column in ("flips", "visits"))
            flip_axis.plot(epochs[1:], np.ma.divide(flip_counts, visit_counts), ".-", color=COLOURS[name])
    for axis in (loss_axis, flip_axis):
        axis.axvline(epochs[run.early_snapshot_index], color="black", linestyle=":", linewidth=1)
    loss_axis.legend(frameon=False)
    return figure


def plot_rows(run: RunSource, count: int = 5) -> Figure:
    """Plot the DIH and the loss at each visit of single rows (the paper's Figures 2, 7 and 8).

    Args:
        run: An output directory or a checkpoint.
        count: The number of hard rows, and of easy rows.

    Returns:
        A figure with a DIH panel and a loss panel.

    Raises:
        ValueError: `run` is a run of `SyllabusTrainer`.
    """
    run = resolve_run(run, HardnessRun)
    epochs, snapshots, rng = run.snapshot_epochs, run.snapshots, np.random.default_rng(0)
    figure, (dih_axis, loss_axis) = create_panels(("Epoch", "DIH"), ("Epoch", "Loss at each visit"), sharex=True)
    is_visited = np.diff(snapshots["visits"], axis=0, prepend=0) > 0
    for name in ("hard", "easy"):
        for line_index, row in enumerate(rng.permutation(run.get_groups()[name])[:count]):
            style = {"color": COLOURS[name], "alpha": 0.7, "linewidth": 1, "marker": "."}
            dih_axis.plot(epochs, snapshots["dih"][:, row], label=None if line_index else name, **style)
            loss_axis.plot(epochs[is_visited[:, row]], snapshots["last_loss"][is_visited[:, row], row], **style)
    dih_axis.legend(frameon=False)
    return figure


def plot_stability(run: RunSource) -> Figure:
    """Plot the overlap of each epoch's hard and easy groups with those of later epochs (the paper's Figure 4).

    Args:
        run: An output directory or a checkpoint.

    Returns:
        A figure with one heat map for each group.

    Raises:
        ValueError: `run` is a run of `SyllabusTrainer`.
    """
    run = resolve_run(run, HardnessRun)
    epochs = run.snapshot_epochs
    figure, axes = create_panels(
        ("Later epoch", "Hardest fifth that stays"), ("Later epoch", "Easiest fifth that stays"), height=3.6
    )
    ticks = np.arange(len(epochs))[:: -(-len(epochs) // 8)]
    for axis, hard in zip(axes, (True, False), strict=True):
        overlaps = np.full((len(epochs), len(epochs)), np.nan)
        for earlier, later in combinations_with_replacement(range(len(epochs)), 2):
            overlaps[earlier, later] = run.compute_overlap(earlier, later, hard)
        image = axis.imshow(overlaps, vmin=0, vmax=1, cmap="viridis", aspect="auto")
        axis.set_xticks(ticks, epochs[ticks])
        axis.set_yticks(ticks, epochs[ticks])
        axis.set_ylabel("Earlier epoch")
    figure.colorbar(image, ax=axes, format=PercentFormatter(1))
    return figure


def plot_classes(run: RunSource) -> Figure:
    """Plot mean DIH and visits by class. Beyond `MAX_CLASS_COUNT` classes, only the hardest and easiest are shown.

    Args:
        run: An output directory or a checkpoint.

    Returns:
        A figure with one bar chart for each.

    Raises:
        ValueError: `run` is a run of `SyllabusTrainer`, or its rows do not have one class each.
    """
    run = resolve_run(run, HardnessRun)
    if "label" not in run.table:
        raise ValueError(f"`run` must have one class for each row, but its table has only {list(run.table)}.")
    is_scored = (run.table["label"] >= 0) & np.isfinite(run.table["dih"])
    labels = run.table["label"][is_scored]
    counts = np.bincount(labels)
    means = [np.bincount(labels, run.table[column][is_scored]) / counts.clip(min=1) for column in ("dih", "visits")]
    order = np.array([label for label in np.argsort(means[0]) if counts[label]], int)
    title = "Mean DIH"
    if len(order) > MAX_CLASS_COUNT:
        title += f": both ends of {len(order):,} classes"
        order = np.concatenate([order[: MAX_CLASS_COUNT // 2], order[-MAX_CLASS_COUNT // 2 :]])
    figure, axes = create_panels(("", title), ("", "Visits per row"), height=0.8 + 0.22 * len(order), sharey=True)
    for axis, values, colour in zip(axes, means, ("hard", "easy"), strict=True):
        axis.barh(range(len(order)), values[order], color=COLOURS[colour])
        axis.margins(y=0.01)
    axes[0].set_yticks(
        range(len(order)),
        [format_tick_label(run.rows.table.get_class_name(label)) for label in order],
        parse_math=False,
    )
    return figure
