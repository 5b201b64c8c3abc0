"""Print the table of the raw results of syllabus.py, and draw each benchmark's curves."""

from statistics import mean

import numpy as np
from matplotlib.figure import Figure

from .harness import DOCS_DIRECTORY, ResultStore, format_mean_std, print_table
from .mixtures import MIXTURES
from .syllabus import CONTENDERS


def group_records(name: str) -> dict[str, list[dict]]:
    store = ResultStore("syllabus")
    return {x: records for x in CONTENDERS if (records := store.find_records(mixture=name, contender=x, split="test"))}


def compute_mean_curve(records: list[dict]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean seconds and metric at each evaluation that every run reached."""
    length = min(len(record["curve"]) for record in records)
    _, seconds, values = np.mean([record["curve"][:length] for record in records], 0).T
    return seconds, values


def compute_seconds_to_goal(records: list[dict], goal: float, has_own_goal: bool) -> float:
    """Return the median over runs that stop at the goal, and otherwise the time at which the mean curve reaches it."""
    if has_own_goal:
        return float(np.median([x["curve"][-1][1] if x["curve"][-1][2] <= goal else np.inf for x in records]))
    seconds, values = compute_mean_curve(records)
    if not (is_reached := values <= goal + 1e-9).any():
        return np.inf
    span = slice(max((index := int(is_reached.argmax())) - 1, 0), index + 1)
    return float(np.interp(-goal, -values[span], seconds[span]))


def build_rows(name: str) -> list[list]:
    """The reference is the better fixed mixture. Its lowest value is the goal, and its run sets the equal time."""
    mixture, groups, rows = MIXTURES[name], group_records(name), []
    fixed = [groups[each] for each in ("uniform", "proportional") if each in groups]
    reference = min(fixed, key=lambda records: compute_mean_curve(records)[1].min())
    goal = mixture.goal or compute_mean_curve(reference)[1].min()
    equal_seconds = mean(record["curve"][-1][1] for record in reference)
    reference_seconds = compute_seconds_to_goal(reference, goal, bool(mixture.goal))
    for index, (contender, records) in enumerate(groups.items()):
        results = [{"value": np.interp(equal_seconds, *np.transpose(record["curve"])[1:])} for record in records]
        speedup = reference_seconds / compute_seconds_to_goal(records, goal, bool(mixture.goal))
        result = "" if mixture.goal else format_mean_std(results, "value", digits=3)
        if "completed_tasks" in records[0]:
            result += f" ({format_mean_std(records, 'completed_tasks', digits=0)} tasks complete)"
        rows.append(
            ["" if index else mixture.title, contender, len(records), result, f"{speedup:.2f}x" if speedup else "never"]
        )
    return rows


def plot_curves(names: list[str]) -> Figure:
    figure, lines = Figure(figsize=(3.4 * len(names), 3.4), layout="constrained"), {}
    for position, name in enumerate(names, 1):
        axes = figure.add_subplot(1, len(names), position, xlabel="CPU seconds", ylabel="Held-out loss")
        for contender, records in group_records(name).items():
            style = {"color": f"C{list(CONTENDERS).index(contender)}", "linewidth": 1 + 1.5 * (contender == "default")}
            (lines[contender],) = axes.plot(*compute_mean_curve(records), **style)
        axes.set_title(MIXTURES[name].title, fontsize=10)
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False)
    return figure


def main():
    rows = [row for name in MIXTURES if group_records(name) for row in build_rows(name)]
    print_table(["Benchmark", "Mixture", "Seeds", "Result at equal time", "Speed-up"], rows)
    plot_curves(["sources", "sources_target", "domains"]).savefig(DOCS_DIRECTORY / "images" / "syllabus.png", dpi=80)


if __name__ == "__main__":
    main()
