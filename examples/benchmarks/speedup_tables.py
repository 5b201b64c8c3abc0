"""Print the tables of the raw results of speedup.py, and draw accuracy against time."""

from collections import defaultdict
from statistics import mean

from matplotlib.figure import Figure

from .contenders import CONTENDERS
from .harness import DOCS_DIRECTORY, ResultStore, format_mean_std, print_table
from .speedup import TIME_FIELD, find_learning_rate
from .workloads import WORKLOADS

PLOTTED_WORKLOADS = ("domains", "intents", "fashion")


def group_records(store_name: str, workload: str) -> dict[str, list[dict]]:
    """Return the workload's test runs on the hardware of its latest one, by contender."""
    groups = defaultdict(list)
    for record in (records := ResultStore(store_name).find_records(workload=workload, split="test")):
        has_chosen_rate = record["learning_rate"] == find_learning_rate(workload, record["contender"])
        if has_chosen_rate and record["hardware"] == records[-1]["hardware"]:
            groups[record["contender"]].append(record)
    return {name: groups[name] for name in CONTENDERS if name in groups}


def compute_mean(records: list[dict], name: str) -> float:
    return mean(record.get(name, 0) for record in records)


def format_speedup(groups: dict[str, list[dict]], contender: str) -> str:
    if not {"trainer", contender} <= groups.keys():
        return ""
    return f"{compute_mean(groups['trainer'], TIME_FIELD) / compute_mean(groups[contender], TIME_FIELD):.2f}x"


def print_results() -> None:
    rows = []
    for name, workload in WORKLOADS.items():
        for index, (contender, records) in enumerate((groups := group_records("speedup", name)).items()):
            has_classes = "accuracy" in records[0]
            rows.append(
                [
                    "" if index else workload.title,
                    CONTENDERS[contender].title,
                    len(records),
                    format_mean_std(records, "accuracy", 100) if has_classes else "",
                    format_mean_std(records, "loss", digits=3),
                    format_mean_std(records, "worst_class_accuracy", 100, 1) if has_classes else "",
                    format_mean_std(records, TIME_FIELD, digits=0),
                    format_speedup(groups, contender),
                ]
            )
    print_table(
        ["Workload", "Setting", "Seeds", "Accuracy (%)", "Loss", "Worst class (%)", "Seconds", "Speed-up"], rows
    )


def print_parts() -> None:
    rows = []
    for name, workload in WORKLOADS.items():
        groups, step_groups = group_records("speedup", name), group_records("steps", name)
        shares = ["", "", ""]
        if records := [record for record in groups.get("swap", []) if "updates" in record]:
            pairs = ("visits", "plain_visits"), ("scoring_visits", "plain_visits"), ("updates", "steps")
            shares = [f"{compute_mean(records, part) / compute_mean(records, whole):.2f}" for part, whole in pairs]
        speedups = [format_speedup(step_groups, contender) for contender in ("padding_only", "grouped", "rebalanced")]
        if records or step_groups:
            rows.append([workload.title, *shares, *speedups])
    header = ["Rows trained", "Rows scored", "Updates", "Padding alone", "`group_by_length`", "`batch_rebalance`"]
    print_table(["Workload", *header], rows)


def plot_accuracy_against_time() -> Figure:
    figure = Figure(figsize=(3.4 * len(PLOTTED_WORKLOADS), 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(PLOTTED_WORKLOADS)), PLOTTED_WORKLOADS, strict=True):
        groups = group_records("speedup", name)
        for label, contenders in {
            "Trainer, shortened and full": ("shortened", "trainer"),
            "DIHCLTrainer": ("swap",),
            "Trainer, group_by_length": ("grouped",),
            "Trainer, batch_rebalance": ("rebalanced",),
        }.items():
            if not groups.keys() >= set(contenders):
                continue
            seconds = [compute_mean(groups[each], TIME_FIELD) for each in contenders]
            axes.plot(seconds, [100 * compute_mean(groups[x], "accuracy") for x in contenders], marker="o", label=label)
        middle = mean(axes.get_ylim())
        axes.set(xlabel="Seconds", ylabel="Test accuracy (%)", title=WORKLOADS[name].title)
        axes.set(xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(middle - 1, middle + 1))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def main():
    print_results()
    print()
    print_parts()
    if all("shortened" in group_records("speedup", name) for name in PLOTTED_WORKLOADS):
        plot_accuracy_against_time().savefig(DOCS_DIRECTORY / "images" / "speedup.png", dpi=80)


if __name__ == "__main__":
    main()
