"""Language modelling with SyllabusTrainer, on text drawn from Kneser-Ney character models of depth 0 to 10.

bible -f gen1:1-rev22:21 > kjv.txt
python examples/run_ngrams.py --text_file kjv.txt --output_dir out/ngrams
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import nltk.lm.counter
import torch
from nltk.lm import NgramCounter, Vocabulary
from nltk.lm.smoothing import KneserNey
from nltk.util import ngrams

from common.lstm import LSTM, LSTMArguments, parse_lstm_arguments
from hf_dihcl import SyllabusTrainer
from hf_dihcl.pipelines.training import run_trainer

DEPTHS, DISCOUNT = range(11), 0.75


@dataclass
class NgramArguments(LSTMArguments):
    text_file: str = field(default="kjv.txt", metadata={"help": "One verse a line, each after its reference."})
    corpus_characters: int = field(default=100_000, metadata={"help": "Fit the models to this much of the text."})
    task_characters: int = field(default=100_000, metadata={"help": "Draw this much text from each model."})
    row_characters: int = field(default=50, metadata={"help": "The length of a row."})


class NgramModels:
    """NLTK's Kneser-Ney at every depth. It searches all contexts for each continuation count, so those are indexed."""

    def __init__(self, text: str):
        nltk.lm.counter.MAX_NGRAMS = len(DEPTHS) * len(text)  # the whole Bible needs more than NLTK's default
        self.counts = NgramCounter(ngrams(text, depth + 1) for depth in DEPTHS)
        self.continuations = defaultdict(Counter)
        for depth in DEPTHS[1:]:
            for context, followers in self.counts[depth + 1].items():
                self.continuations[context[1:]].update(followers.keys())
        self.vocabulary = Vocabulary(text)

    def build_estimator(self, depth: int) -> KneserNey:
        estimator = KneserNey(self.vocabulary, self.counts, depth + 1, DISCOUNT)
        estimator._continuation_counts = lambda word, context=(): (
            self.continuations[context][word],
            self.continuations[context].total(),
        )
        return estimator

    def generate_text(self, depth: int, length: int, rng: random.Random) -> str:
        estimator = self.build_estimator(depth)

        @cache
        def get_distribution(context):
            """Return the characters that follow `context` and their probabilities. None denotes back-off."""
            if not context:
                characters = list(self.counts.unigrams)
                return characters, [estimator.unigram_score(character) for character in characters]
            characters = list(self.counts[context])
            if not characters or (len(context) < depth and not self.continuations[context]):
                return [None], [1]
            alphas, gammas = zip(*(estimator.alpha_gamma(character, context) for character in characters), strict=True)
            return [*characters, None], [*alphas, gammas[0]]

        text = []
        for _ in range(length):
            context = tuple(text[-depth:]) if depth else ()
            while (character := rng.choices(*get_distribution(context))[0]) is None:
                context = context[1:]
            text.append(character)
        return "".join(text)


@cache
def build_tasks(text: str, character_count: int, row_length: int) -> dict[str, list[dict]]:
    models, id_by_character, tasks = (
        NgramModels(text),
        {character: i for i, character in enumerate(sorted(set(text)))},
        {},
    )
    for depth in DEPTHS:
        tokens = torch.tensor(
            [
                id_by_character[character]
                for character in models.generate_text(depth, character_count, random.Random(depth))
            ]
        )
        tasks[f"{depth}-gram"] = [
            {"input_ids": row[:-1], "labels": row[1:]} for row in tokens.unfold(0, row_length, row_length)
        ]
    return tasks


def prepare_trainer(argv=None):
    """Return the trainer that `argv` configures, and the keyword arguments of its model card."""
    paper_overrides = {"corpus_characters": 5_000_000, "task_characters": 1_000_000, "row_characters": 150, "layers": 2}
    data_args, args, config = parse_lstm_arguments(
        NgramArguments, argv, paper_overrides, max_steps=1500, learning_rate=0.01
    )
    verses = Path(data_args.text_file).read_text(encoding="utf-8-sig").splitlines()
    text = " ".join(verse.partition(" ")[2] for verse in verses)[: data_args.corpus_characters]
    tasks = build_tasks(text, data_args.task_characters, data_args.row_characters)
    eval_row_count = data_args.task_characters // data_args.row_characters // 10
    trainer = SyllabusTrainer(
        model=LSTM(len(set(text)), len(set(text)), data_args),
        args=args,
        train_dataset={name: rows[eval_row_count:] for name, rows in tasks.items()},
        eval_dataset={name: rows[:eval_row_count] for name, rows in tasks.items()},
        syllabus_config=config,
    )
    return trainer, {}


if __name__ == "__main__":
    run_trainer(*prepare_trainer())
