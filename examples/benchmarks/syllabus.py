"""The default syllabus beside fixed mixtures and ODM, by the time to a goal and the result at equal time."""

import argparse
import math
import tempfile
import time
from functools import partial
from itertools import product
from statistics import mean

import datasets
import numpy as np
import torch
import transformers as hf

import run_babi
from hf_dihcl import SyllabusConfig, SyllabusTrainer
from hf_dihcl.syllabus.signals import SIGNALS

from .harness import ResultStore, freeze_imported_objects
from .mixtures import MIXTURES
from .workloads import add_sources

CONTENDERS = {
    "uniform": {"signal": "fixed", "task_prior": "uniform"},
    "proportional": {"signal": "fixed", "task_prior": "proportional"},
    "default": {},
    "odm": {"signal": "uniform"},
    "target": {"signal": "target"},
    "searched": {"signal": "fixed"},
    **{name: {"signal": name} for name in SIGNALS},
}
SEARCH_SEED, SEARCH_ROUND_COUNT = 10, 6


class OdmTrainer(SyllabusTrainer):
    """Online Data Mixing (Albalak et al., 2023): Exp3 with a moving average of each task's training loss as reward."""

    def training_step(self, *args, **kwargs):
        loss, scheduler = super().training_step(*args, **kwargs), self.task_scheduler
        task_count, step = len(scheduler.tasks), scheduler.state.step + 1
        if step == 1:
            self.rewards = np.zeros(task_count)
        index = scheduler.task_index
        self.rewards[index] += 0.1 * (float(loss) / scheduler.get_policy()[index] - self.rewards[index])
        rate = min(1 / task_count, math.sqrt(math.log(task_count) / (task_count * step)))
        scheduler.bandit.exploration = task_count * rate
        scheduler.bandit.state.log_weights = torch.from_numpy(rate * self.rewards).log_softmax(0).numpy()
        return loss


class LearningCurveCallback(hf.TrainerCallback):
    """Records the CPU seconds without evaluation, and the metric's mean over the evaluated tasks."""

    def __init__(self, trainer, mixture):
        self.trainer, self.mixture, self.points, self.seconds = trainer, mixture, [], 0.0
        self.start_time = time.process_time()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % (self.mixture.step_count // self.mixture.evaluation_count) == 0:
            self.seconds += time.process_time() - self.start_time
            self.metrics = self.trainer.evaluate()
            value = mean(self.metrics[f"eval_{task}_{self.mixture.metric}"] for task in self.trainer.eval_dataset)
            self.points.append([state.global_step, round(self.seconds, 2), round(value, 4)])
            control.should_training_stop |= value <= (self.mixture.goal or 0)
            self.start_time = time.process_time()


def measure_contender(paths, name: str, contender: str, split: str, seed: int, prior: dict | None = None) -> dict:
    mixture = MIXTURES[name]
    hf.set_seed(seed)
    arguments = mixture.build_arguments(paths, split, seed)
    args = hf.TrainingArguments(
        paths.scratch_directory,
        seed=seed,
        max_steps=mixture.step_count,
        learning_rate=mixture.learning_rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=mixture.batch_size,
        per_device_eval_batch_size=256,
        prediction_loss_only=mixture.metric == "loss",
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    config = SyllabusConfig(target_task=mixture.target_task, **{"task_prior": prior} | CONTENDERS[contender])
    trainer = (OdmTrainer if contender == "odm" else SyllabusTrainer)(args=args, syllabus_config=config, **arguments)
    trainer.remove_callback(hf.PrinterCallback)
    freeze_imported_objects()
    trainer.add_callback(curve := LearningCurveCallback(trainer, mixture))
    trainer.train()
    policies = {"mean_policy": trainer.task_scheduler.get_mean_policy(), "last_policy": trainer.syllabus()}
    return {
        "curve": curve.points,
        **{key: {task: round(value, 4) for task, value in policy.items()} for key, policy in policies.items()},
        **({"completed_tasks": run_babi.count_completed_tasks(curve.metrics)} if name == "babi" else {}),
    }


def search_mixture(store: ResultStore, paths, name: str) -> dict:
    """Return the best fixed mixture on validation data, among three others' mean policies and mutations of the best."""

    def get_record(contender, prior=None, **key):
        measure = partial(measure_contender, paths, name, contender, "validation", SEARCH_SEED, prior)
        return store.get_or_measure(
            measure, mixture=name, contender=contender, split="validation", seed=SEARCH_SEED, **key
        )

    records, rng = [get_record(each) for each in ("uniform", "proportional")], np.random.default_rng(0)
    prior = get_record("default")["mean_policy"]
    for search_round in range(SEARCH_ROUND_COUNT):
        records.append(get_record("searched", prior, search_round=search_round))
        best = min(records, key=lambda record: min(point[2] for point in record["curve"]))["mean_policy"]
        prior = {task: weight * rng.lognormal(0, 0.7) for task, weight in best.items()}
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_sources(parser, "bible", "banking77", "clinc150", "gsm8k", "babi_dir")
    parser.add_argument("--mixtures", nargs="+", default=list(MIXTURES), choices=MIXTURES)
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS)[:6], choices=CONTENDERS)
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[5, 6, 7, 8, 9], help="Seeds 0 to 4 informed the policy."
    )
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    args = parser.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    store = ResultStore("syllabus")
    with tempfile.TemporaryDirectory() as args.scratch_directory:
        for name, seed, contender in product(args.mixtures, args.seeds, args.contenders):
            if contender not in ("target", "tpg") or MIXTURES[name].target_task:
                prior = search_mixture(store, args, name) if contender == "searched" else None
                measure = partial(measure_contender, args, name, contender, args.split, seed, prior)
                print(store.get_or_measure(measure, mixture=name, contender=contender, split=args.split, seed=seed))


if __name__ == "__main__":
    main()
