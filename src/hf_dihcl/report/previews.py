"""Preview a row of the user's dataset as a thumbnail, as text, or both."""

import base64
import io
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from PIL import Image

from hf_dihcl.data.images import load_image
from hf_dihcl.report.text import truncate_text

THUMBNAIL_SIZE = 144
MAX_TEXT_LENGTH = 500


@dataclass
class Preview:
    image: str | None  # a data URL
    text: str | None


def encode_data_url(content: bytes, image_format: str) -> str:
    """Return `content` as a data URL of media type `image/{image_format}`."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def open_stored_rows(dataset: Any) -> Any:
    """Return a view of `dataset` whose rows `read_row` reads. A `datasets.Dataset` neither transforms nor decodes."""
    return dataset.with_format("arrow") if isinstance(dataset, Dataset) else dataset


def read_row(rows: Any, position: int) -> Mapping[Any, Any]:
    """Return a row of the result of `open_stored_rows` by column."""
    row = rows[position].to_pylist()[0] if isinstance(rows, Dataset) else rows[position]
    return row if isinstance(row, Mapping) else dict(enumerate(row if isinstance(row, tuple) else [row]))


def build_preview(row: Mapping[Any, Any], tokenizer: Any, omitted_columns: Collection[str]) -> Preview:
    """Build the preview of one row.

    Args:
        row: The result of `read_row`.
        tokenizer: Decodes `input_ids` if the row has no text. May be None.
        omitted_columns: Columns that are not shown, such as the labels.

    Returns:
        The row's strings and its first image: a file, a PIL image, or a tensor of shape `(1 or 3, height, width)`.
    """
    values = [value for name, value in row.items() if name not in omitted_columns]
    thumbnails = (url for value in values if (url := _encode_thumbnail(value)))
    texts = [value for value in values if isinstance(value, str) and value]
    if not texts and tokenizer is not None and "input_ids" in row:
        texts = [tokenizer.decode(row["input_ids"], skip_special_tokens=True)]
    return Preview(next(thumbnails, None), truncate_text(" · ".join(texts), MAX_TEXT_LENGTH) or None)


def decode_token(row: Mapping[Any, Any], position: int, tokenizer: Any) -> str | None:
    """Return the token at `position`, counted without padding, or None if the row's targets are not its tokens."""
    input_ids, labels = row.get("input_ids"), row.get("labels", row.get("input_ids"))
    if tokenizer is None or input_ids is None or np.ndim(labels) != 1 or np.asarray(labels).dtype.kind != "i":
        return None
    # Labels of another length are the tokens of a decoder.
    is_aligned = len(labels) == len(input_ids)
    position += int(np.argmax(row.get("attention_mask", 1))) if is_aligned else 0
    return tokenizer.decode((input_ids if is_aligned else labels)[position : position + 1]) or None


def _encode_thumbnail(value: Any) -> str | None:
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
        try:
            value = load_image(value["bytes"] or value["path"] or b"", THUMBNAIL_SIZE)
        except ValueError:  # such as audio, or a file that is gone
            return None
    if getattr(value, "ndim", 0) == 3 and value.shape[0] in (1, 3):
        pixels = np.moveaxis(np.array(value.tolist(), float), 0, -1)
        pixels = 255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)
        value = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8))
    if not isinstance(value, Image.Image):
        return None
    thumbnail_image, buffer = value.convert("RGB"), io.BytesIO()
    thumbnail_image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    thumbnail_image.save(buffer, "jpeg", quality=85)
    return encode_data_url(buffer.getvalue(), "jpeg")
