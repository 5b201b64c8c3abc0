"""The cost of the curriculum's own work, in time and in memory. Linux only."""

import argparse
import ctypes
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context

import datasets
import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback

from hf_dihcl import DIHCLConfig
from hf_dihcl.pipelines.comparison import swap_trainer
from hf_dihcl.sampling.importance_curriculum import ImportanceCurriculum
from hf_dihcl.sampling.order import EpochOrder
from hf_dihcl.scores.hardness import HardnessSettings
from hf_dihcl.scores.measurements import pack_measurements
from hf_dihcl.scores.run_scores import RunScores
from run_image_classification import prepare_trainer

from .harness import RECIPES_DIRECTORY, ResultStore, build_flags, get_hardware_name, measure_training
from .interleaving import time_gpu_runs, time_interleaved
from .workloads import WORKLOADS, add_sources
from .worst_cases import WORST_CASES, build_perceptron_trainer, build_quiet_trainer

# Every score is computed and used, but no work is saved.
UNSKIPPED_CONFIG = DIHCLConfig(min_share=1, trim_padding=False)
WORKLOAD_STEP_COUNTS = {"fashion": 150, "domains_tiny": 100, "domains": 15}
PAIR_COUNT = 5


class StoppingCallback(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step >= 300


def measure_peak_memory(budget):
    """Return the peak resident MB, beyond the libraries, of training on 4 x 128 tokens. Needs a new process."""
    torch.set_num_threads(1)
    ctypes.CDLL(None).mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: freed tensors go back to the system
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=150_000, **sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(150_000, (32, 128))]
    with tempfile.TemporaryDirectory() as directory:
        # Merged steps have full batches with weights. SGD keeps no state, so the logits dominate the peak.
        settings = {"optim": "sgd", "per_device_train_batch_size": 4, "num_train_epochs": 1 + bool(budget)}
        trainer = build_quiet_trainer(model, rows, directory, **settings)
        trainer = swap_trainer(trainer, DIHCLConfig(budget=budget, merge_steps=True)) if budget else trainer
        initial_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        trainer.train()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak) // 1024


def measure_memory(args):
    results = {}
    for name, budget in {"trainer_mb": None, "weighted_mb": 0.5}.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            results[name] = process.submit(measure_peak_memory, budget).result()
    return results


def compare_runs(build_baseline, build_candidate) -> dict:
    """Return the baseline's median seconds, and the quartiles of the candidate's over them, in pairs of whole runs."""
    pairs, time_runs = [], time_gpu_runs if torch.cuda.is_available() else time_interleaved
    for order in islice(cycle([1, -1]), PAIR_COUNT):
        pairs.append(time_runs([build_baseline, build_candidate][::order])[::order])
    baseline, candidate = np.transpose(pairs)
    return {
        "baseline_seconds": round(float(np.median(baseline)), 2),
        "ratios": np.quantile(candidate / baseline, [0.25, 0.5, 0.75]).round(3).tolist(),
    }


def measure_swap(build_plain_trainer, args, config=None):
    return compare_runs(build_plain_trainer, lambda directory: swap_trainer(build_plain_trainer(directory), config))


def measure_unskipped_steps(name, step_count, args):
    workload = WORKLOADS[name]
    build = partial(workload.build_trainer, getattr(args, workload.source), "test", 0, max_steps=step_count)
    return measure_swap(build, args, UNSKIPPED_CONFIG)


def measure_equal_trainers(args):
    """Time a `Trainer` against another, which shows the error of the method."""
    return compare_runs(WORST_CASES["token_classes"], WORST_CASES["token_classes"])


def measure_epoch_count(args):
    """Time the first steps of a run of 200,000 epochs against those of a run of 100."""

    def build_stopping_trainer(epochs, output_directory):
        trainer = swap_trainer(build_perceptron_trainer(256, output_directory, num_train_epochs=epochs))
        trainer.add_callback(StoppingCallback)
        return trainer

    return compare_runs(partial(build_stopping_trainer, 100), partial(build_stopping_trainer, 200_000))


def measure_sampling(args):
    """Time the second epoch's sampling and score updates, without a model, in microseconds a plain visit."""
    results, rng = {}, np.random.default_rng(0)
    for row_count in (100_000, 1_000_000):
        losses, order = rng.random(row_count) ** 8, EpochOrder.from_indices(rng.permutation(row_count), 256, 1, 1)
        curriculum = ImportanceCurriculum(RunScores(row_count, HardnessSettings()), 2 * order.step_count)
        for _ in range(2):
            start_time = time.process_time()
            curriculum.start_epoch()
            curriculum.set_order(order)
            for index in range(order.step_count):
                for batch in curriculum.get_step(index).batches:
                    curriculum.record_visits(batch.indices, pack_measurements(losses[batch.indices]))
                curriculum.complete_step(0.1)
                if curriculum.is_update_due:
                    curriculum.update_scores()
        results[f"microseconds_{row_count}"] = round(1e6 * (time.process_time() - start_time) / row_count, 2)
    return results


def measure_diversity(args):
    """Run the paper's Fashion-MNIST recipe on every row, for three epochs of the smallest WideResNet."""
    flags = build_flags(dataset_name=args.fashion_mnist, model_name_or_path="dihcl_wrn_10_1", num_train_epochs=3)
    recipe = str(RECIPES_DIRECTORY / "paper" / "fashion_mnist.json")
    return measure_training(prepare_trainer, [recipe, *flags, *build_flags(eval_strategy="no")])


def main():
    parts = {name: partial(measure_swap, build) for name, build in WORST_CASES.items()}
    parts |= {name: partial(measure_unskipped_steps, name, count) for name, count in WORKLOAD_STEP_COUNTS.items()}
    functions = measure_equal_trainers, measure_epoch_count, measure_memory, measure_sampling, measure_diversity
    parts |= {function.__name__.removeprefix("measure_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    add_sources(parser, "fashion_mnist", "clinc150")
    args = parser.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    for name in args.parts:
        store, hardware = ResultStore("overhead"), get_hardware_name()
        print(store.get_or_measure(partial(parts[name], args), part=name, hardware=hardware))


if __name__ == "__main__":
    main()
