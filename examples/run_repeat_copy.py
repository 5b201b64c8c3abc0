"""Repeat copy with SyllabusTrainer: read a sequence of bit vectors, then write it a given number of times.

There is a task for each length and count of repeats, and the largest is the target.

python examples/run_repeat_copy.py --signal tpg --output_dir out/repeat_copy
"""

from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import torch

from common.lstm import IGNORE_INDEX, LSTM, LSTMArguments, parse_lstm_arguments
from hf_dihcl import SyllabusTrainer
from hf_dihcl.pipelines.image_inputs import collate_identity
from hf_dihcl.pipelines.training import run_trainer


@dataclass
class CopyArguments(LSTMArguments):
    size: int = field(default=4, metadata={"help": "The largest length, and the most repeats."})
    bits: int = field(default=3, metadata={"help": "The width of a vector."})


@dataclass
class RepeatCopy(torch.utils.data.Dataset):
    length: int
    repeats: int
    data_args: CopyArguments
    row_count: int
    seed: int

    def __post_init__(self):
        shape = (self.row_count, self.length, self.data_args.bits)
        self.vectors = torch.from_numpy(np.random.default_rng([self.seed, *shape, self.repeats]).random(shape) < 0.5)

    def __len__(self):
        return self.row_count

    def __getitem__(self, index):
        return self.__getitems__([index])

    def __getitems__(self, indices):
        """Inputs are the vectors and a delimiter with the repeat count. Labels are the copies and an end marker."""
        vectors, output_start = self.vectors[indices], self.length + 1
        inputs = torch.zeros(len(indices), output_start + self.length * self.repeats + 1, self.data_args.bits + 2)
        inputs[:, : self.length, :-2] = vectors
        inputs[:, self.length, -2:] = torch.tensor([1, self.repeats / self.data_args.size])
        labels = torch.zeros_like(inputs[..., 1:])
        labels[:, :output_start], labels[:, output_start:-1, :-1], labels[:, -1, -1] = (
            IGNORE_INDEX,
            vectors.repeat(1, self.repeats, 1),
            1,
        )
        return {"inputs_embeds": inputs, "labels": labels}


def compute_bit_error(prediction):
    """Return the fraction of the copied bits that are incorrect."""
    logits, labels = prediction.predictions[:, :-1, :-1], prediction.label_ids[:, :-1, :-1]
    return {"bit_error": float(((logits > 0) != labels)[labels != IGNORE_INDEX].mean())}


def prepare_trainer(argv=None):
    """Return the trainer that `argv` configures, and the keyword arguments of its model card."""
    data_args, args, config = parse_lstm_arguments(
        CopyArguments,
        argv,
        {"size": 13, "bits": 8},
        max_steps=4000,
        target_task="largest",
        learning_rate=0.01,
        remove_unused_columns=False,
    )
    shapes = {
        f"{length} x {repeats}": (length, repeats)
        for length, repeats in product(range(1, data_args.size + 1), repeat=2)
    }
    target = list(shapes)[-1] if config.target_task == "largest" else config.target_task
    trainer = SyllabusTrainer(
        model=LSTM(data_args.bits + 2, data_args.bits + 1, data_args),
        args=args,
        train_dataset={name: RepeatCopy(*shape, data_args, 2**15, args.seed) for name, shape in shapes.items()},
        eval_dataset={name: RepeatCopy(*shape, data_args, 256, 0) for name, shape in shapes.items() if name == target},
        data_collator=collate_identity,
        compute_metrics=compute_bit_error,
        syllabus_config=replace(config, target_task=target),
    )
    return trainer, {}


if __name__ == "__main__":
    run_trainer(*prepare_trainer())
