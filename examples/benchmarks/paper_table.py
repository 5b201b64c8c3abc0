"""The DIH paper's Table 1 and Figure 3, scaled down to one CPU core."""

import argparse
from functools import partial
from statistics import mean

import matplotlib.pyplot as plt
import numpy as np
from transformers import TrainerCallback

from run_image_classification import prepare_trainer

from .harness import (
    DOCS_DIRECTORY,
    RECIPES_DIRECTORY,
    ResultStore,
    build_flags,
    format_mean_std,
    measure_training,
    print_table,
)
from .workloads import add_sources

SCALE_DOWN_FLAGS = build_flags(
    model_name_or_path="dihcl_convnet_tiny",
    max_train_samples=10_000,
    num_train_epochs=30,
    max_shift=2,
    eval_strategy="no",
    diversity=False,
)
LEARNING_RATES = (0.03, 0.1, 0.3)
METHODS = {
    "Random mini-batches": build_flags(selection="uniform", budget=1),
    "Random, equal visits": build_flags(selection="uniform"),
    "SPL": build_flags(selection="spl"),
    "MCL": build_flags(selection="mcl"),
    "DIHCL-Rand, loss": build_flags(selection="rand", hardness="loss"),
    "DIHCL-Rand, loss change": build_flags(selection="rand", hardness="loss_change"),
    "DIHCL-Exp, loss": build_flags(selection="exp", hardness="loss"),
    "DIHCL-Exp, loss change": build_flags(selection="exp", hardness="loss_change"),
    "DIHCL-Beta, flip": build_flags(selection="beta", hardness="flip"),
    "DIHCL-Rand, loss, diverse": build_flags(selection="rand", hardness="loss", diversity=True),
}
# Plain Trainer, with one schedule of its own, for as many steps as the method named.
BASELINES = {"Trainer, equal visits": "DIHCL-Rand, loss", "Trainer, diverse run's visits": "DIHCL-Rand, loss, diverse"}


class EvaluateAfterEpisodes(TrainerCallback):
    def __init__(self, episodes):
        self.episodes = episodes

    def on_epoch_end(self, args, state, control, **kwargs):
        control.should_evaluate = round(state.epoch) in self.episodes[2:-1]


def prepare_with_curve(argv):
    trainer, model_card_kwargs = prepare_trainer(argv)
    if hasattr(trainer, "dihcl_config"):
        trainer.add_callback(EvaluateAfterEpisodes(trainer.dihcl_config.episodes))
    return trainer, model_card_kwargs


def get_accuracy_curve(trainer):
    logs = [log for log in trainer.state.log_history if "eval_accuracy" in log]
    return {
        "curve": [[log["step"], log["eval_accuracy"]] for log in logs],
        "evaluation_seconds": round(sum(log["eval_runtime"] for log in logs[:-1]), 2),
    }


def run_methods(results, name, dataset, seeds):
    def get_record(method, argv, split, rate, seed):
        split_flags = build_flags(train_val_split=0.1) if split == "validation" else []
        settings = build_flags(dataset_name=dataset, learning_rate=rate, seed=seed)
        argv = [str(RECIPES_DIRECTORY / "paper" / f"{name}.json"), *SCALE_DOWN_FLAGS, *argv, *split_flags, *settings]
        key = {"dataset": name, "method": method, "split": split, "rate": rate, "seed": seed}
        return results.get_or_measure(partial(measure_training, prepare_with_curve, argv, get_accuracy_curve), **key)

    def select_learning_rate(method, argv):
        return max(LEARNING_RATES, key=lambda rate: get_record(method, argv, "validation", rate, 0)["accuracy"])

    rate = select_learning_rate("Random, equal visits", METHODS["Random, equal visits"])
    for seed in seeds:
        steps = {method: get_record(method, argv, "test", rate, seed)["steps"] for method, argv in METHODS.items()}
        for baseline, method in BASELINES.items():
            argv = build_flags(plain=True, max_steps=steps[method], warmup_steps=0.2)
            get_record(baseline, argv, "test", select_learning_rate(baseline, argv), seed)


def print_results(results):
    names = sorted({row["dataset"] for row in results.find_records()}, reverse=True)
    figure, axes = plt.subplots(1, len(names), figsize=(12, 5), layout="constrained", squeeze=False)
    for name, axis in zip(names, axes[0], strict=True):
        table = []
        for method in [*METHODS, *BASELINES]:
            runs = results.find_records(dataset=name, method=method, split="test")
            training_fraction = mean(run["seconds"] - run["evaluation_seconds"] for run in runs) / mean(
                run["seconds"] for run in runs
            )
            cpu_seconds = training_fraction * mean(run["cpu_seconds"] for run in runs)
            visits = [f"{runs[0].get(metric, 0):,}" for metric in ("visits", "scoring_visits")]
            table.append(
                [method, format_mean_std(runs, "accuracy", 100), *visits, f"{cpu_seconds:.0f}", runs[0]["rate"]]
            )
            steps, accuracy = np.mean([run["curve"] for run in runs], 0).T
            baseline_style = (
                {"marker": "*^"[list(BASELINES).index(method)], "color": "k", "ls": "", "ms": 9}
                if method in BASELINES
                else {}
            )
            axis.plot(
                steps,
                100 * accuracy,
                label=method,
                **{"marker": ".", "ls": "-" if "DIH" in method else "--", **baseline_style},
            )
        print(f"\n{name}")
        print_table(["Method", "Accuracy", "Visits", "Rows scored", "CPU seconds", "Rate"], table)
        axis.set(title=name, xlabel="Training batches", ylabel="Test accuracy (%)")
        axis.grid(alpha=0.3)
    figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS_DIRECTORY / "images" / "paper-figure-3.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_sources(parser, "fashion_mnist", "cifar10")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    results = ResultStore("paper_table")
    for name in ("fashion_mnist", "cifar10"):
        run_methods(results, name, getattr(args, name), args.seeds)
    print_results(results)


if __name__ == "__main__":
    main()
