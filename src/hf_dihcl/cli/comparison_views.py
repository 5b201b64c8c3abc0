"""The table and the plot of `hf-dihcl compare`."""

from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from hf_dihcl.pipelines.comparison import Contender, RunResult

STYLES = {Contender.PLAIN: ("#555555", "s"), Contender.SWAP: ("#0072b2", "o"), Contender.SHORTENED: ("#d55e00", "^")}


def format_table(results: dict[Contender, list[RunResult]], metric_name: str) -> str:
    """Return each contender's time, metric and held-out loss, as means with their standard deviations over seeds."""

    def format_spread(values: list[float], digits: int) -> str:
        return f"{fmean(values):.{digits}f}" + (f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else "")

    rows = [["", "seconds", metric_name, "held-out loss"]]
    for contender, runs in results.items():
        metrics = [format_spread([run.eval_metrics[name] for run in runs], 4) for name in (metric_name, "loss")]
        rows.append([contender, format_spread([run.seconds for run in runs], 1), *metrics])
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "   ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)]) for name, *cells in rows
    )


def plot_comparison(results: dict[Contender, list[RunResult]], metric_name: str) -> Figure:
    """Plot the metric and the held-out loss of every run against its time. Lines join the runs of a seed."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = {metric_name: metric_name.replace("_", " "), "loss": "held-out loss"}
    for axes, (name, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        points = np.array([[(run.seconds, run.eval_metrics[name]) for run in runs] for runs in results.values()])
        axes.plot(points[..., 0], points[..., 1], color="0.85", linewidth=1, zorder=1)
        for contender, contender_points in zip(results, points, strict=True):
            color, marker = STYLES[contender]
            axes.scatter(*contender_points.T, color=color, marker=marker, label=contender.value, zorder=2)
        axes.set(xlabel="training time (s)", ylabel=title, xlim=(0, 1.08 * points[..., 0].max()))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(results), frameon=False)
    return figure
