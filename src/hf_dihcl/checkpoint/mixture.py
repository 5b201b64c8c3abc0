"""The file in which a syllabus saves its mean mixture, for use as another run's prior."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_dihcl.checkpoint.durability import replace_durably

MIXTURE_FILE = "task_mixture.json"
FORMAT = 1


def save_mixture(weights: Mapping[str, float], directory: Path) -> None:
    """Write the mixture file of `directory` atomically."""
    partial_path = directory / f"_{MIXTURE_FILE}.{os.getpid()}.partial"
    try:
        partial_path.write_text(json.dumps({"format": FORMAT, "weights": weights}, indent=2), encoding="ascii")
        replace_durably(partial_path, directory / MIXTURE_FILE)
    finally:
        partial_path.unlink(missing_ok=True)


def load_mixture(path: str | os.PathLike) -> dict[str, Any]:
    """Return the weights in a mixture file, or in that of the directory `path`.

    Raises:
        ValueError: There is no such file, or it has another format.
    """
    path = Path(path, MIXTURE_FILE) if Path(path).is_dir() else Path(path)
    try:
        content = json.loads(path.read_bytes())
        version, weights = content["format"], dict(content["weights"])
    except (KeyError, OSError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not the {MIXTURE_FILE} of a run: {error!r:.200}") from error
    if version != FORMAT:
        raise ValueError(f"{path} has format {version!r:.20}, and this release reads {FORMAT}. Upgrade hf-dihcl.")
    return weights
