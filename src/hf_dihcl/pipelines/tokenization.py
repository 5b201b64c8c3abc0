"""Load a tokenizer, and tokenize columns of text in batches."""

import uuid
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from datasets import Dataset
from transformers import AutoTokenizer

from hf_dihcl.data.progress import track_progress
from hf_dihcl.data.training_data import Rows

BATCH_ROW_COUNT = 1000
# A text that will be truncated is first cut to this many characters for each token, which bounds the tokenizer's work.
MAX_TOKEN_CHARACTERS = 100


def load_tokenizer(name: str) -> Any:
    """Return the tokenizer of the model `name`, with a padding token."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def limit_length(length: int, tokenizer: Any, config: Any) -> int:
    """Return `length`, or the most tokens that the model takes if that is lower."""
    return min(length, tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or length)


def cut_texts(texts: list[str], max_length: int) -> list[str]:
    """Return `texts` without what lies far beyond `max_length` tokens."""
    return [text[: max_length * MAX_TOKEN_CHARACTERS] for text in texts]


def iterate_batches(rows: Rows) -> Iterator[Rows]:
    """Yield consecutive batches of `rows`, under a progress bar."""
    for start in track_progress(range(0, len(rows["row_number"]), BATCH_ROW_COUNT), "Tokenizing", "batch"):
        yield {name: column[start : start + BATCH_ROW_COUNT] for name, column in rows.items()}


def build_dataset(rows: Rows, encode_batch: Callable[[Rows], dict[str, Any]]) -> Dataset:
    """Return a dataset of the columns that `encode_batch` gives for each batch of `rows`."""
    tables = [pa.table(encode_batch(batch)) for batch in iterate_batches(rows)]
    return Dataset(pa.concat_tables(tables, promote_options="permissive"), fingerprint=uuid.uuid4().hex)
