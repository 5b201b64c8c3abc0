"""A sweep of eight learning rates with Trainer, and with DIHCLTrainer, whose trials share their scores."""

import argparse
import tempfile
import time
from functools import partial

import datasets
import numpy as np
import optuna
import torch
from transformers import PrinterCallback, Trainer

from hf_dihcl import DIHCLConfig, DIHCLTrainer

from .harness import ResultStore
from .workloads import WORKLOADS, add_sources

TRAINERS = {
    "trainer": Trainer,
    "swap": DIHCLTrainer,
    "swap_unshared": partial(DIHCLTrainer, dihcl_config=DIHCLConfig(share_trial_scores=False)),
}


def measure_sweep(path: str, workload: str, contender: str, seed: int, epochs: float) -> dict:
    """Return the validation loss of each rate, and the time of the whole search."""
    job, losses = WORKLOADS[workload], {}
    rates = [float(f"{rate:.2g}") for rate in job.learning_rate * 2 ** np.linspace(-2.5, 2.5, 8)]
    with tempfile.TemporaryDirectory() as directory:
        plain = job.build_trainer(path, "validation", seed, directory, num_train_epochs=epochs)
        components = {
            name: getattr(plain, name) for name in ("args", "train_dataset", "eval_dataset", "processing_class")
        }
        model_class, config = type(plain.model), plain.model.config
        trainer = TRAINERS[contender](
            model_init=lambda: model_class.from_pretrained(job.model, config=config), **components
        )
        trainer.remove_callback(PrinterCallback)

        def record_loss(metrics):
            losses[trainer.args.learning_rate] = round(metrics["eval_loss"], 4)
            return metrics["eval_loss"]

        start_time = time.process_time()
        trainer.hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", rates)},
            record_loss,
            len(rates),
            sampler=optuna.samplers.GridSampler({"learning_rate": rates}, seed=seed),
            pruner=optuna.pruners.NopPruner(),
        )
        return {"cpu_seconds": round(time.process_time() - start_time, 1), "losses": sorted(losses.items())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_sources(parser, "clinc150", "banking77")
    parser.add_argument("--workload", default="domains_tiny", help="A text workload of speedup.py.")
    parser.add_argument("--contenders", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    for contender in args.contenders:
        key = {"workload": args.workload, "contender": contender, "seed": args.seed, "epochs": args.epochs}
        measure = partial(measure_sweep, getattr(args, WORKLOADS[args.workload].source), **key)
        print(ResultStore("sweep").get_or_measure(measure, **key))


if __name__ == "__main__":
    main()
