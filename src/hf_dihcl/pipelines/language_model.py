"""Causal language modelling, on blocks of text or on prompts with their completions."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, batched, chain, islice, pairwise
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorForSeq2Seq

from hf_dihcl.data.training_data import Rows, TrainingData
from hf_dihcl.pipelines.arguments import ModelArguments
from hf_dihcl.pipelines.job import Job
from hf_dihcl.pipelines.metrics import IGNORE_INDEX, TokenAccuracy, predict_tokens
from hf_dihcl.pipelines.tokenization import build_dataset, cut_texts, iterate_batches, limit_length, load_tokenizer

# A tokenizer needs over a hundred bytes for each character, so a long text is tokenized in pieces, cut before a space.
PIECE_PATTERN = re.compile(r".{1,100000}(?:\Z|(?= ))|.{1,100000}", re.DOTALL)
PIECES_PER_CALL = 32


def split_into_blocks(data: TrainingData, tokenizer: Any, block_size: int) -> None:
    """Replace the rows of each split with blocks of `input_ids`. The last block may be shorter.

    The lines of a text file stay one text. Any other row is a document, and is followed by one end-of-text token.
    """
    end_ids = [tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id]
    start_ids = [token for token in tokenizer("")["input_ids"][:1] if token not in end_ids]
    are_lines = [is_plain_text and tokenizer.eos_token is not None for is_plain_text in data.is_plain_text]
    for split, rows in list(data.splits.items()):
        arrays = []
        for batch in iterate_batches(rows):
            is_line = [are_lines[index] for index in batch["source_index"]]
            texts = [text + "\n" * flag for text, flag in zip(batch["text"], is_line, strict=True)]
            for ids, flag in zip(_tokenize_in_pieces(texts, tokenizer), is_line, strict=True):
                arrays.append(np.array(ids if flag else start_ids + ids + end_ids * (ids[-1:] != end_ids), np.int32))
        tokens, row_ends = np.concatenate(arrays), list(accumulate(map(len, arrays)))
        # No block spans two of the sources that are mixed, and a block of one token would have no target.
        is_last = np.diff(rows["source_index"], append=-1) != 0 if data.task_names else [-1]
        edges = list(pairwise([0, *np.array(row_ends)[is_last]]))
        starts = np.concatenate([np.arange(start, end - 1, block_size) for start, end in edges])
        stops = np.concatenate([(np.arange(x, end - 1, block_size) + block_size).clip(max=end) for x, end in edges])
        first_rows = np.searchsorted(row_ends, starts, "right")
        last_rows = np.searchsorted(row_ends, stops)
        data.splits[split] = {
            "source_index": np.take(rows["source_index"], first_rows).tolist(),
            "row_number": np.take(rows["row_number"], first_rows).tolist(),
            "end_row_number": np.take(rows["row_number"], last_rows).tolist(),
            "input_ids": [tokens[start:stop] for start, stop in zip(starts, stops, strict=True)],
        }
        data.leave_out(split, [None] * len(starts))  # removes a split without blocks


def _tokenize_in_pieces(texts: list[str], tokenizer: Any) -> Iterator[list[int]]:
    pieces = [PIECE_PATTERN.findall(text) for text in texts]
    piece_ids = (
        ids
        for group in batched(chain.from_iterable(pieces), PIECES_PER_CALL, strict=False)
        for ids in tokenizer(list(group), add_special_tokens=False, verbose=False)["input_ids"]
    )
    return (list(chain.from_iterable(islice(piece_ids, len(each)))) for each in pieces)


def encode_blocks(rows: Rows) -> dict[str, Any]:
    """Return the model's inputs for rows of `split_into_blocks`. Every token is a target."""
    return {"input_ids": rows["input_ids"], "labels": rows["input_ids"]}


def tokenize_blocks(data: TrainingData, args: ModelArguments) -> None:
    """Cut the text of `data` into blocks for the model of `args`. Rows are held out afterwards."""
    tokenizer, config = load_tokenizer(args.model_name_or_path), AutoConfig.from_pretrained(args.model_name_or_path)
    split_into_blocks(data, tokenizer, limit_length(args.block_size, tokenizer, config))


def prepare_language_model_job(data: TrainingData, args: ModelArguments) -> Job:
    """Describe a causal language model for blocks, or for prompts, whose tokens are not targets."""
    name = args.model_name_or_path
    tokenizer = load_tokenizer(name)
    if "prompt" in data.columns:
        _tokenize_completions(
            data, tokenizer, limit_length(args.max_seq_length, tokenizer, AutoConfig.from_pretrained(name))
        )
    encode_batch = _encode_completions if "prompt" in data.columns else encode_blocks
    tokenizer.padding_side = "right"  # the loss and the position IDs assume it
    trainer_kwargs = {
        "processing_class": tokenizer,
        "data_collator": DataCollatorForSeq2Seq(tokenizer),
        "compute_metrics": TokenAccuracy.compute_metrics,
        "preprocess_logits_for_metrics": predict_tokens,
    }
    datasets = {split: build_dataset(rows, encode_batch) for split, rows in data.splits.items()}
    return Job(data, datasets, partial(AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32), trainer_kwargs)


def _tokenize_completions(data: TrainingData, tokenizer: Any, max_length: int) -> None:
    """Add `input_ids` and `prompt_length`. A prompt is tokenized alone, as it is when the model generates."""
    end_id, cut_count = tokenizer.eos_token_id, 0
    for split, rows in list(data.splits.items()):
        input_ids, prompt_lengths = [], []
        for batch in iterate_batches(rows):
            prompts = tokenizer(cut_texts(batch["prompt"], max_length), verbose=False)["input_ids"]
            completions = tokenizer(cut_texts(batch["completion"], max_length), add_special_tokens=False, verbose=False)
            for prompt, completion in zip(prompts, completions["input_ids"], strict=True):
                ids = prompt + completion + [end_id] * (end_id is not None and completion[-1:] != [end_id])
                cut_count += split == "train" and len(prompt) < max_length < len(ids)
                input_ids.append(np.array(ids[:max_length], np.int32))
                prompt_lengths.append(len(prompt))
        rows.update(input_ids=input_ids, prompt_length=prompt_lengths)
        reason = f"the prompt fills all {max_length} tokens (see --max_seq_length)"
        data.leave_out(split, [reason if length >= max_length else None for length in prompt_lengths])
    if cut_count:
        data.notes.append(f"{cut_count:,} training rows are cut to {max_length} tokens (see --max_seq_length)")


def _encode_completions(rows: Rows) -> dict[str, Any]:
    pairs = zip(rows["input_ids"], rows["prompt_length"], strict=True)
    labels = [np.where(np.arange(len(ids)) < prompt_length, IGNORE_INDEX, ids) for ids, prompt_length in pairs]
    return {"input_ids": rows["input_ids"], "labels": labels}
