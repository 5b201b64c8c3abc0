"""Find what is missing or damaged in a checkpoint directory."""

import json
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from hf_dihcl.checkpoint.storage import STATE_FILE, load_state

TRAINER_STATE_FILE = "trainer_state.json"
RESTART_ADVICE = "load its weights with from_pretrained, and call train() without resume_from_checkpoint."
# The files of `torch.save`, which are ZIP archives.
ARCHIVE_PATTERNS = ("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth", "*model*.bin")


def read_saved_step(checkpoint: Path) -> int | None:
    """Return the step in `trainer_state.json`, which Trainer writes last, or None if it is unreadable."""
    try:
        return int(json.loads((checkpoint / TRAINER_STATE_FILE).read_text(encoding="utf-8"))["global_step"])
    except OSError, ValueError, KeyError, TypeError:
        return None


def is_half_written(checkpoint: Path) -> bool:
    """Return whether one of these trainers began to save `checkpoint` and did not finish.

    The state file is written first, through temporary files, and `trainer_state.json` last. Only the other processes'
    random states can precede it.
    """
    names = [path.name for path in checkpoint.iterdir()]
    is_ours = STATE_FILE in names or all(name.startswith((STATE_FILE, ".tmp", "rng_state_")) for name in names)
    return is_ours and read_saved_step(checkpoint) is None


def find_integrity_error(checkpoint: Path, process_index: int = 0, process_count: int = 1) -> str | None:
    """Return why the process `process_index` cannot resume from `checkpoint`, or None if it can."""
    if not checkpoint.is_dir():
        return f"There is no checkpoint at {checkpoint}."
    if (step := read_saved_step(checkpoint)) is None:
        return f"{checkpoint} is incomplete: it has no readable {TRAINER_STATE_FILE}."
    if not (checkpoint / STATE_FILE).exists():
        return (
            f"{checkpoint} has no {STATE_FILE}: it comes from plain Trainer, or from the Hub without push_scores. "
            f"To start from it, {RESTART_ADVICE}"
        )
    try:
        state = load_state(checkpoint)
    except ValueError as error:
        return str(error)
    if state.step != step:
        return f"{checkpoint} mixes the files of steps {state.step} and {step}."
    # Trainer would resume without these files and without a warning. DeepSpeed has its own, in global_step*.
    is_deepspeed = any(checkpoint.glob("global_step*"))
    required_patterns = [] if is_deepspeed else ["*optimizer*", "scheduler.pt"]
    if state.process_count == process_count:
        required_patterns.append("rng_state.pth" if process_count == 1 else f"rng_state_{process_index}.pth")
    for pattern in required_patterns:
        if not any(checkpoint.glob(pattern)):
            return f"{checkpoint} has no {pattern.strip('*')}: it is incomplete, or was saved with save_only_model."
    if not is_deepspeed and not any(checkpoint.rglob("*model*")):
        return f"{checkpoint} is incomplete: it has no model weights."
    if path := _find_damaged_file(checkpoint):
        return f"{path} is missing, cut short or damaged."
    return None


def _find_damaged_file(checkpoint: Path) -> Path | None:
    """Check the structure of each file, which a truncation breaks, without reading its tensors."""
    for pattern in ARCHIVE_PATTERNS:
        for path in checkpoint.glob(pattern):
            if not zipfile.is_zipfile(path):
                return path
    paths = set(checkpoint.rglob("*.safetensors"))
    for index_path in checkpoint.glob("*.safetensors.index.json"):
        try:
            paths |= {checkpoint / name for name in json.loads(index_path.read_bytes())["weight_map"].values()}
        except ValueError, KeyError:
            return index_path
    for path in sorted(paths):
        try:
            with safe_open(path, "numpy"):
                pass
        except SafetensorError, OSError:
            return path
    for path in checkpoint.glob("*config.json"):
        try:
            json.loads(path.read_bytes())
        except ValueError:
            return path
    return None
