"""The 20 bAbI question-answering tasks with SyllabusTrainer. A task is complete at under 5% test error.

python examples/run_babi.py --babi_dir tasks_1-20_v1-2/en-10k --output_dir out/babi
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from common.lstm import LSTM, LSTMArguments, parse_lstm_arguments
from hf_dihcl import SyllabusTrainer
from hf_dihcl.pipelines.training import run_trainer


@dataclass
class BabiArguments(LSTMArguments):
    babi_dir: str = field(default="en-10k", metadata={"help": "The directory of qa*_train.txt and qa*_test.txt."})
    max_words: int = field(default=48, metadata={"help": "Keep this many words from the end of a story."})


def read_questions(path: Path, max_words: int) -> list[tuple[list[str], str]]:
    """Return each question's last `max_words` words, with the preceding story, and its answer."""
    questions, story = [], []
    for line in filter(None, path.read_text(encoding="utf-8-sig").lower().splitlines()):
        sentence, *answer = line.split("\t")
        line_number, *words = re.findall(r"\w+|[.?]", sentence)
        story = [] if line_number == "1" else story
        if answer:
            questions.append(((story + words)[-max_words:], answer[0]))
        else:
            story += words
    return questions


def collate_questions(rows):
    words = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True, padding_side="left")
    return {"input_ids": words, "labels": torch.tensor([row["labels"] for row in rows])}


def compute_error_rate(prediction):
    return {"error": float((prediction.predictions.argmax(1) != prediction.label_ids).mean())}


def count_completed_tasks(metrics: dict[str, float]) -> int:
    return sum(value < 0.05 for name, value in metrics.items() if name.endswith("_error"))


def prepare_trainer(argv=None):
    """Return the trainer that `argv` configures, and the keyword arguments of its model card."""
    paper_overrides = {"max_words": 2000, "layers": 2}
    data_args, args, config = parse_lstm_arguments(
        BabiArguments, argv, paper_overrides, max_steps=4000, learning_rate=0.01
    )
    splits = {}
    for split in ("train", "test"):
        files = sorted(
            Path(data_args.babi_dir).glob(f"qa*_{split}.txt"), key=lambda path: int(path.name.split("_")[0][2:])
        )
        if not files:
            raise ValueError(f"--babi_dir {data_args.babi_dir} has no qa*_{split}.txt. Set it to the en-10k directory.")
        splits[split] = {path.name.split("_")[0]: read_questions(path, data_args.max_words) for path in files}
    words, answers = {"": 0}, {}
    for tasks in splits.values():
        for name, questions in tasks.items():
            tasks[name] = [
                {
                    "input_ids": [words.setdefault(word, len(words)) for word in question],
                    "labels": answers.setdefault(answer, len(answers)),
                }
                for question, answer in questions
            ]
    trainer = SyllabusTrainer(
        model=LSTM(len(words), len(answers), data_args),
        args=args,
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
        data_collator=collate_questions,
        compute_metrics=compute_error_rate,
        syllabus_config=config,
    )
    return trainer, {}


if __name__ == "__main__":
    print(f"Tasks under 5% error: {count_completed_tasks(run_trainer(*prepare_trainer()))}")
