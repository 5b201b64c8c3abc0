"""The bytes that each process receives from DIHCLTrainer's exchanges. Launch it with torchrun."""

import pickle
import tempfile
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import PrinterCallback, TrainingArguments

from hf_dihcl import DIHCLTrainer

from .harness import Perceptron, ResultStore


def measure_exchange(row_count: int, step_count: int) -> dict:
    rng, received_sizes = np.random.default_rng(0), []
    rows = Dataset.from_dict(
        {"pixel_values": rng.random((row_count, 2), np.float32), "labels": rng.integers(2, size=row_count)}
    )

    def gather_and_count(values):
        received_sizes.append(len(pickle.dumps(results := gather_object(values))))
        return results

    with (
        tempfile.TemporaryDirectory() as directory,
        patch("hf_dihcl.trainers.data_parallel.gather_object", gather_and_count),
    ):
        args = TrainingArguments(
            directory,
            max_steps=step_count,
            per_device_train_batch_size=64,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = DIHCLTrainer(Perceptron(torch.nn.Linear(2, 2)), args, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        visit_count = trainer.train().metrics["dihcl/visits"]
    return {
        "process_count": args.world_size,
        "row_count": row_count,
        "visits": visit_count,
        "bytes": sum(received_sizes),
    }


def main():
    for row_count, step_count in ((100_000, 64), (1_000_000, 64), (1_000_000, 256)):
        record = measure_exchange(row_count, step_count)
        if torch.distributed.get_rank() == 0:
            key = {name: record[name] for name in ("process_count", "row_count", "visits")}
            print(ResultStore("exchange").get_or_measure(partial(dict, record), **key))


if __name__ == "__main__":
    main()
