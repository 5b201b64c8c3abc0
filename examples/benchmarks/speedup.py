"""Accuracy, held-out loss and time of DIHCLTrainer, beside plain Trainer at full length and at equal time."""

import argparse
import tempfile
from functools import partial
from itertools import product
from statistics import mean

import datasets
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import PrinterCallback

from hf_dihcl.pipelines.comparison import measure_run

from .contenders import CONTENDERS
from .harness import ResultStore, get_hardware_name, tune_learning_rate
from .workloads import WORKLOADS, add_sources

# On a CPU, the process's own time is less disturbed by other processes than the wall clock is.
TIME_FIELD = "seconds" if torch.cuda.is_available() else "cpu_seconds"


def measure_contender(path: str, workload: str, contender: str, split: str, seed: int, fraction: float, **arguments):
    """Train and evaluate once, and return the fields of the record."""
    job, method, update_count = WORKLOADS[workload], CONTENDERS[contender], [0]

    def count_update(*_):
        update_count[0] += 1

    with tempfile.TemporaryDirectory() as directory, register_optimizer_step_post_hook(count_update):
        trainer = job.build_trainer(path, split, seed, directory, **method.get_arguments(job.batch_size), **arguments)
        trainer = method.convert_trainer(trainer, fraction)
        trainer.remove_callback(PrinterCallback)
        if "max_steps" in arguments:
            trainer.eval_dataset = trainer.eval_dataset.take(1)
        result = measure_run(trainer)
    eval_metrics = {} if "max_steps" in arguments else result.eval_metrics
    return {
        **{name: value for name, value in eval_metrics.items() if name.endswith(("accuracy", "loss"))},
        **{name.removeprefix("dihcl/"): value for name, value in result.train_metrics.items() if "dihcl/" in name},
        "steps": trainer.state.global_step,
        "updates": update_count[0],
        "seconds": round(result.seconds, 2),
        "cpu_seconds": round(result.cpu_seconds, 2),
    }


def find_step_fraction(workload: str, contender: str) -> float:
    """Return 1 or, for the shortened Trainer, the mean time of the swap's stored runs over that of Trainer's."""
    if contender != "shortened":
        return 1
    key = {"workload": workload, "learning_rate": WORKLOADS[workload].learning_rate, "hardware": get_hardware_name()}
    swap, plain = (
        mean(record[TIME_FIELD] for record in ResultStore("speedup").find_records(contender=name, split="test", **key))
        for name in ("swap", "trainer")
    )
    return round(swap / plain, 2)


def get_validation_score(record: dict) -> tuple[float, float]:
    """Return the sort key of a run: its accuracy if it has one, then its negated loss."""
    return record.get("accuracy", 0), -record["loss"]


def find_learning_rate(workload: str, contender: str) -> float:
    """Return the workload's rate or, for the shortened Trainer, the best that `search_learning_rate` has stored."""
    store = ResultStore("learning_rates")
    if contender == "shortened" and (records := store.find_records(workload=workload, contender=contender)):
        return max(records, key=get_validation_score)["learning_rate"]
    return WORKLOADS[workload].learning_rate


def search_learning_rate(path: str, workload: str, contender: str) -> float:
    """Return the best rate on validation rows. With no skipping, the swap has Trainer's gradient sooner."""
    fraction, initial_rate = find_step_fraction(workload, contender), WORKLOADS[workload].learning_rate

    def compute_score(rate: float) -> tuple[float, float]:
        measure = partial(
            measure_contender, path, workload, "padding_only", "validation", 0, fraction, learning_rate=rate
        )
        key = {"workload": workload, "contender": contender, "learning_rate": rate}
        return get_validation_score(ResultStore("learning_rates").get_or_measure(measure, **key))

    return tune_learning_rate(compute_score, (initial_rate, 2 * initial_rate))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_sources(parser, *dict.fromkeys(workload.source for workload in WORKLOADS.values()))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["trainer", "swap", "shortened"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--learning_rate", type=float, help="Unset: the workload's, or the shortened Trainer's best.")
    parser.add_argument("--search", action="store_true", help="Only search the rates of trainer or shortened.")
    parser.add_argument("--max_steps", type=int, help="Only time this many steps of text, into steps.jsonl.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    store = ResultStore("steps" if args.max_steps else "speedup")
    for name, seed, contender in product(args.workloads, args.seeds, args.contenders):
        path = getattr(args, WORKLOADS[name].source)
        if args.search:
            print(name, contender, search_learning_rate(path, name, contender))
            continue
        key = {"workload": name, "contender": contender, "split": args.split, "seed": seed}
        key["learning_rate"] = args.learning_rate or find_learning_rate(name, contender)
        key |= {"max_steps": args.max_steps} if args.max_steps else {}
        measure = partial(measure_contender, path, fraction=find_step_fraction(name, contender), **key)
        print(store.get_or_measure(measure, hardware=get_hardware_name(), **key))


if __name__ == "__main__":
    main()
