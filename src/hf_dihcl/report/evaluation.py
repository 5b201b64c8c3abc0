"""The latest evaluation that `Trainer` saved beside a run's state."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_dihcl.checkpoint.directory import read_headers
from hf_dihcl.checkpoint.storage import RunState

SPEED_SUFFIXES = ("runtime", "_per_second", "_time", "samples", "num_tokens")
# The first of these that a run has is its headline. Otherwise that is any metric before the loss.
HEADLINE_METRICS = ("accuracy", "f1", "pearsonr", "perplexity")


@dataclass(frozen=True)
class Evaluation:
    """`metrics` has the headline first. `step` is None for an evaluation after training."""

    metrics: dict[str, float]
    step: int | None = None


def read_evaluation(directory: Path, state: RunState) -> Evaluation | None:
    """Return the evaluation of the run `state` in `directory` or its checkpoints, or None if there is none."""
    for name, prefix in (("eval", "eval_"), ("all", "eval_"), ("test", "test_")):
        if metrics := _select_metrics(_read_json(directory / f"{name}_results.json", state), prefix):
            return Evaluation(metrics)
    steps = {path: header.step for path, header in read_headers(directory).items() if header.run_id == state.run_id}
    for path in sorted(steps, key=steps.__getitem__, reverse=True):
        for entry in reversed(_read_json(path / "trainer_state.json", state).get("log_history", [])):
            if metrics := _select_metrics(entry):
                return Evaluation(metrics, entry.get("step"))
    return None


def _read_json(path: Path, state: RunState) -> dict[str, Any]:
    """Return `{}` for a file that is missing or unreadable, or that was written before the run started."""
    with suppress(OSError, ValueError):
        if path.stat().st_mtime_ns >= state.start_time and isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def _select_metrics(values: dict[str, Any], prefix: str = "eval_") -> dict[str, float]:
    metrics = {
        name.removeprefix(prefix): value
        for name, value in values.items()
        if name.startswith(prefix) and not name.endswith(SPEED_SUFFIXES) and isinstance(value, int | float)
    }
    names = [name for name in HEADLINE_METRICS if name in metrics] + sorted(metrics, key=lambda x: x.endswith("loss"))
    return {name: metrics[name] for name in names}
