"""Compare `Trainer`, `DIHCLTrainer`, and a `Trainer` that is shortened to the same time, over paired seeds."""

import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import torch
from scipy.stats import t as student_t
from transformers import Trainer

from hf_dihcl.trainers.dihcl_config import DIHCLConfig
from hf_dihcl.trainers.dihcl_trainer import DIHCLTrainer

# A run counts as lossless if its held-out loss is at most this fraction higher.
MAX_LOSS_INCREASE = 0.05
TRAINER_COMPONENTS = (
    "model",
    "args",
    "data_collator",
    "train_dataset",
    "eval_dataset",
    "processing_class",
    "compute_loss_func",
    "compute_metrics",
    "preprocess_logits_for_metrics",
)


class Contender(StrEnum):
    """The three runs of each seed."""

    PLAIN = "Trainer"
    SWAP = "DIHCLTrainer"
    SHORTENED = "Trainer, equal time"


@dataclass(frozen=True)
class RunResult:
    """The duration of `train`, the metrics that it returned, and those of `evaluate` without their prefix."""

    seconds: float
    cpu_seconds: float
    train_metrics: dict[str, float]
    eval_metrics: dict[str, float]


def swap_trainer(plain_trainer: Trainer, config: DIHCLConfig | None = None) -> DIHCLTrainer:
    """Return a `DIHCLTrainer` with the components of `plain_trainer`."""
    return DIHCLTrainer(**{name: getattr(plain_trainer, name) for name in TRAINER_COMPONENTS}, dihcl_config=config)


def shorten_trainer(plain_trainer: Trainer, fraction: float) -> Trainer:
    """Return `plain_trainer` with `fraction` of its steps, and so a full schedule of its own."""
    args = plain_trainer.args
    args.num_train_epochs *= fraction
    if args.max_steps > 0:
        args.max_steps = math.ceil(args.max_steps * fraction)
    if args.warmup_steps >= 1:  # a count of steps, not a ratio
        args.warmup_steps = math.ceil(args.warmup_steps * fraction)
    return plain_trainer


def measure_run(trainer: Trainer) -> RunResult:
    """Train and evaluate. Only training is timed."""
    # `train` collects garbage, and walking the imported libraries would add the same second to every run.
    gc.collect()
    gc.freeze()
    try:
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        train_metrics = trainer.train().metrics
        if trainer.args.device.type != "cpu":
            torch.accelerator.synchronize()
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    finally:
        gc.unfreeze()
    eval_metrics = {name.removeprefix("eval_"): value for name, value in trainer.evaluate().items()}
    return RunResult(seconds, cpu_seconds, train_metrics, eval_metrics)


def warm_up_device(plain_trainer: Trainer) -> None:
    """Train two steps, so that the first timed run does not pay for lazy imports and the device's start-up."""
    plain_trainer.args.max_steps = 2
    plain_trainer.train()


def compare_trainers(
    build_trainer: Callable[[int], Trainer], seeds: Sequence[int], config: DIHCLConfig | None = None
) -> Iterator[tuple[Contender, int, RunResult]]:
    """Yield each run as it ends.

    Args:
        build_trainer: Returns a new plain `Trainer`, with a new model and new arguments, for a seed.
        seeds: Each one gets a run of every `Contender`.
        config: The settings of `DIHCLTrainer`.
    """
    warm_up_device(build_trainer(seeds[0]))
    for seed in seeds:
        yield Contender.PLAIN, seed, (plain := measure_run(build_trainer(seed)))
        yield Contender.SWAP, seed, (swap := measure_run(swap_trainer(build_trainer(seed), config)))
        shortened_trainer = shorten_trainer(build_trainer(seed), swap.seconds / plain.seconds)
        yield Contender.SHORTENED, seed, measure_run(shortened_trainer)


def compute_ratio_interval(values: Sequence[float], references: Sequence[float]) -> tuple[float, float, float]:
    """Return the geometric mean of paired ratios between the ends of its 95% confidence interval."""
    log_ratios = np.log(np.divide(values, references))
    mean, count = float(log_ratios.mean()), len(log_ratios)
    if count < 2:
        return 0.0, math.exp(mean), math.inf
    margin = student_t.ppf(0.975, count - 1) * log_ratios.std(ddof=1) / math.sqrt(count)
    return math.exp(mean - margin), math.exp(mean), math.exp(mean + margin)


def format_verdict(results: dict[Contender, list[RunResult]]) -> str:
    """Return what the runs show, by time and held-out loss. Each contender's runs are in the same order of seeds."""
    seconds = {contender: [run.seconds for run in runs] for contender, runs in results.items()}
    losses = {contender: [run.eval_metrics["loss"] for run in runs] for contender, runs in results.items()}
    min_speedup, speedup, _ = compute_ratio_interval(seconds[Contender.PLAIN], seconds[Contender.SWAP])
    low, ratio, high = compute_ratio_interval(losses[Contender.SWAP], losses[Contender.PLAIN])
    low_short, short_ratio, high_short = compute_ratio_interval(losses[Contender.SWAP], losses[Contender.SHORTENED])
    figures = (
        f"DIHCLTrainer ran at {speedup:.2f}x the speed of Trainer. Its held-out loss differs by {ratio - 1:+.1%} from "
        f"the full run's, and by {short_ratio - 1:+.1%} from that of a Trainer with the same time."
    )
    if speedup <= 1:
        return f"No gain: no time was saved. {figures}"
    if low_short > 1:
        return f"No gain: a shorter Trainer run does better. {figures}"
    if min_speedup <= 1 or not high_short < 1:
        return f"The seeds cannot tell whether it beats a shorter Trainer run. Add seeds. {figures}"
    if low > 1 + MAX_LOSS_INCREASE:
        return f"It beats a shorter Trainer run, but does not match the full one. {figures}"
    if high > 1 + MAX_LOSS_INCREASE:
        return f"It beats a shorter Trainer run. The seeds cannot tell whether it matches the full one. {figures}"
    return f"It pays: it matches the full run, and beats a shorter one. {figures}"
