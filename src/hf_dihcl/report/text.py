"""Make the user's text safe to write to HTML and SVG."""

import re

MAX_LABEL_LENGTH = 40
# Control characters other than tab and line breaks, surrogates, and the two noncharacters that XML forbids.
_INVALID_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def replace_invalid_characters(text: str) -> str:
    """Return `text` with U+FFFD for each character that UTF-8, HTML or XML does not allow."""
    return _INVALID_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)


def truncate_text(text: str, max_length: int) -> str:
    """Return `text` with at most `max_length` characters. Truncated text ends in an ellipsis."""
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def format_tick_label(name: str) -> str:
    """Return a class or task name as one short line that is valid in an SVG."""
    return truncate_text(replace_invalid_characters(" ".join(name.split())), MAX_LABEL_LENGTH)
