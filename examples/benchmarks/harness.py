"""Run an example script, keep its raw result, and never repeat a finished run."""

import gc
import json
import tempfile
import time
from functools import cache
from importlib.metadata import version
from pathlib import Path
from statistics import mean, stdev

import datasets
import torch

RESULTS_DIRECTORY = Path(__file__).parent / "results"
RECIPES_DIRECTORY = Path(__file__).parents[1] / "recipes"
DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


class ResultStore:
    """One benchmark's raw results: a JSON object per line, written as each run ends."""

    def __init__(self, name: str, results_directory: Path = RESULTS_DIRECTORY):
        self.path = results_directory / f"{name}.jsonl"

    def find_records(self, **key) -> list[dict]:
        """Return the records that contain every item of `key`."""
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [record for record in map(json.loads, lines) if key.items() <= record.items()]

    def get_or_measure(self, measure, **key) -> dict:
        """Return the record for `key`. If there is none, call `measure()` and store its result."""
        if records := self.find_records(**key):
            return records[0]
        versions = {name: version(name) for name in ("torch", "transformers")}
        record = {**key, **measure(), "hardware": get_hardware_name(), "versions": versions}
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)
        return record


def get_hardware_name() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{torch.cpu.get_capabilities()['cpu_name']} CPU, {torch.backends.cpu.get_cpu_capability()}"


class Perceptron(torch.nn.Sequential):
    def forward(self, pixel_values, labels):
        logits = super().forward(pixel_values)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def tune_learning_rate(compute_score, rates: tuple[float, ...]) -> float:
    """Return the rate that maximises `compute_score`. The geometric grid grows until the maximum is interior."""
    grid, ratio = list(rates), rates[1] / rates[0]
    while (best := max(grid, key=compute_score)) in (grid[0], grid[-1]):
        grid = sorted([*grid, float(f"{best * ratio if best == grid[-1] else best / ratio:.2g}")])
    return best


def build_flags(**values) -> list[str]:
    """Return `values` as command-line arguments."""
    return [str(argument) for name, value in values.items() for argument in (f"--{name}", value)]


@cache
def freeze_imported_objects() -> None:
    """`train()` collects garbage, and walking the imported libraries would add the same second to every run."""
    gc.freeze()


def measure_training(prepare_trainer, argv: list[str], get_extra_metrics=lambda trainer: {}) -> dict:
    """Train and evaluate on one thread. `prepare_trainer` is an example script's function of that name."""
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    freeze_imported_objects()
    with tempfile.TemporaryDirectory() as output_directory:
        trainer, _ = prepare_trainer(
            [*argv, *build_flags(output_dir=output_directory, save_strategy="no", disable_tqdm=True)]
        )
        wall_seconds, cpu_seconds = time.perf_counter(), time.process_time()
        metrics = trainer.train().metrics
        wall_seconds, cpu_seconds = time.perf_counter() - wall_seconds, time.process_time() - cpu_seconds
        eval_metrics = {name.removeprefix("eval_"): value for name, value in trainer.evaluate().items()}
        return {
            **{
                name: eval_metrics[name]
                for name in ("accuracy", "worst_class_accuracy", "loss")
                if name in eval_metrics
            },
            "visits": metrics.get("dihcl/visits") or count_plain_visits(trainer),
            **{
                name: metrics[f"dihcl/{name}"]
                for name in ("scoring_visits", "selection_seconds")
                if f"dihcl/{name}" in metrics
            },
            "steps": trainer.state.global_step,
            "seconds": round(wall_seconds, 2),
            "cpu_seconds": round(cpu_seconds, 2),
            **get_extra_metrics(trainer),
        }


def count_plain_visits(trainer) -> int:
    """Return the number of row visits of a single-process `Trainer`."""
    row_count, global_batch_size = len(trainer.train_dataset), trainer.get_total_train_batch_size(trainer.args)
    epochs, steps = divmod(trainer.state.global_step, -(-row_count // global_batch_size))
    return epochs * row_count + steps * global_batch_size


def format_mean_std(records: list[dict], name: str, scale: float = 1, digits: int = 2) -> str:
    """Return the mean ± standard deviation of field `name` over `records`, multiplied by `scale`."""
    values = [record[name] * scale for record in records]
    return f"{mean(values):,.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def print_table(header: list[str], rows: list[list]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
