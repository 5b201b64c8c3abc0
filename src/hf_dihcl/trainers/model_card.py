"""The curriculum's section of a model card."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

TAGS = ("hf-dihcl", "curriculum-learning")
HEADING = "## Curriculum"
# Up to the next heading of the same or a higher level. The first words tell it from a user's section of that name.
SECTION_PATTERN = re.compile(rf"^{HEADING}\n\nTrained with hf-dihcl.*?(?=^##? |\Z)", re.DOTALL | re.MULTILINE)


def has_card_section(path: Path) -> bool:
    """Return whether `path` is a card with the curriculum's section."""
    return path.is_file() and SECTION_PATTERN.search(path.read_text(encoding="utf-8", errors="replace")) is not None


def write_card_section(path: Path, paragraphs: list[str]) -> None:
    """Add the tags to the card at `path`, and add or replace the section. It must begin "Trained with hf-dihcl"."""
    card = ModelCard.load(path)
    card.data.tags = list(dict.fromkeys([*(card.data.tags or []), *TAGS]))
    before, *after = SECTION_PATTERN.split(card.text)
    card.text = "\n\n".join([before.rstrip(), HEADING, *paragraphs, "".join(after)]).rstrip() + "\n"
    # Atomically, since a background upload may be reading the card.
    partial_path = path.with_name(f"_{path.name}.partial")
    card.save(partial_path)
    partial_path.replace(path)


def format_literal(value: Any) -> str:
    """Return Markdown that shows `value` as one line of plain text, whatever it contains."""
    return "`" + json.dumps(str(value), ensure_ascii=False)[1:-1].replace("`", "'") + "`"


def format_list(values: Mapping[str, Any]) -> str:
    """Return a Markdown list of names and their literal values."""
    return "\n".join(f"- {name}: {format_literal(value)}" for name, value in values.items())
