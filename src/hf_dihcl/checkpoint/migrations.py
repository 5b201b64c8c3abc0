"""Convert a stored state from each format to the next. Migrations use stored keys, never the names of fields."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hf_dihcl.checkpoint.schema import Arrays

type StoredValues = tuple[Arrays, dict[str, Any]]
type Migration = Callable[[Arrays, dict[str, Any]], StoredValues]


def _migrate_dihcl_format_1(arrays: Arrays, metadata: dict[str, Any]) -> StoredValues:
    """Format 2 adds each visit's confidence and rank, and the estimated fraction of wrong labels."""
    values = np.pad(arrays["visited.values"], ((0, 0), (0, 2)), constant_values=np.nan)
    return {**arrays, "visited.values": values, "tracker.wrong_share": np.zeros(1)}, metadata


def _migrate_dihcl_format_2(arrays: Arrays, metadata: dict[str, Any]) -> StoredValues:
    """Format 3 has flat keys, counts the work of each epoch, and makes the buffered visits self-contained."""
    arrays, config, progress = dict(arrays), metadata["config"], metadata["progress"]
    indices, epoch, steps = arrays["visited.ids"], progress["epoch"], progress["steps"]
    planned_epochs, run = metadata["plan"]["epochs"], metadata["plan"]["run"]

    def select_visited(*keys: str) -> np.ndarray:
        values = np.ones(len(arrays["tracker.dih"]), np.float32)
        if (key := next((key for key in keys if key in arrays), None)) is not None:
            values[arrays["subset.indices"]] = arrays[key]
        return values[indices]

    # The new columns are the gradient norm, the target count and the token count.
    arrays["visited.values"] = np.pad(arrays["visited.values"], ((0, 0), (0, 3)), constant_values=np.nan)
    arrays["visited.weights"] = select_visited("subset.logged", "subset.weights")
    arrays["visited.divisors"] = select_visited("subset.chances")
    arrays["label_noise.row_histogram"], arrays["label_noise.rejected_histogram"] = np.zeros((2, 256))

    epoch_steps = [each["steps"] for each in planned_epochs[: epoch + 1]]
    epoch_visits = [each["visits"] for each in planned_epochs[: epoch + 1]]
    is_epoch_complete = epoch < 0 or progress["stopped"] or steps >= epoch_steps[-1]
    epoch_rows = run["rows"] - run["rows"] % run["batch"] * run["drop_last"]
    plain_visits = max(epoch + steps / max(epoch_steps[-1:] or [1]), 0) * epoch_rows
    if run["max_steps"] > 0:
        plain_visits = (sum(epoch_steps[:-1]) + steps) * epoch_rows / planned_epochs[0]["steps"]
    elif epoch >= 0 and epoch + 1 > run["epochs"]:  # a fractional last epoch
        plain_visits = (epoch + (run["epochs"] - epoch) * steps / epoch_steps[-1]) * epoch_rows
    if epoch >= 0:
        epoch_steps[-1], epoch_visits[-1] = steps, len(indices)

    values = {
        "class_names": metadata["class_names"],
        "selection_name": config["selection"],
        "note": metadata["plan"]["note"],
        "step_loss": 0.0,
        "scores.epoch": epoch,
        "scores.epoch_visit_count": 0,
        "scores.non_finite_visit_count": 0,
        "scores.is_diverged": False,
        "hardness.measure": config["hardness"],
        **{
            f"hardness.{key}": config[key]
            for key in ("new_observation_weight", "initial_hardness", "divide_by_learning_rate")
        },
        "tracker.clock": float(arrays.pop("tracker.clock")[0]),
        "tracker.top_rate": float(arrays.pop("tracker.top_rate")[0]),
        "label_noise.class_count": 0,
        "label_noise.noise_rate": float(arrays.pop("tracker.wrong_share")[0]),
        "visited.step_count": steps,
        "visited.learning_rate_sum": progress["rate_sum"],
        "visited.epoch_fraction": 1.0,
        "progress.seed": metadata["seed"],
        "progress.max_steps": sum(each["steps"] for each in planned_epochs),
        "progress.epoch_steps": epoch_steps,
        "progress.epoch_visits": epoch_visits,
        "progress.step": sum(epoch_steps),
        "progress.is_epoch_complete": is_epoch_complete,
        "progress.plain_visits": plain_visits,
        "progress.scoring_visits": progress["scored"],
        "source.unit": "row",
        "source.indices": None,
    }
    for key, plan in {"plan": metadata["plan"], "requested_plan": metadata["asked"]}.items():
        rows = [[each[name] for name in ("rows", "steps", "visits", "round")] for each in plan["epochs"]]
        arrays[f"{key}.epochs"] = np.array(rows, np.int64)
        values |= {f"{key}.note": plan["note"], **{f"{key}.run.{name}": value for name, value in plan["run"].items()}}
    return arrays, values


def _migrate_dihcl_format_3(arrays: Arrays, metadata: dict[str, Any]) -> StoredValues:
    """Format 4 adds each row's time of visit, rival probability, confidence, variability and worst position."""
    is_visited, time = arrays["tracker.visits"] > 0, float(max(metadata["scores.epoch"], 0))
    time *= 0.01 if (arrays["tracker.label"] >= 0).any() else 1  # with classes, an epoch lasts about this long
    unknown_keys = ("tracker.other_probability", "tracker.confidence", "tracker.variability")
    new_arrays = {
        **{key: np.full(len(is_visited), np.nan, np.float16) for key in unknown_keys},
        "tracker.last_visit_time": (is_visited * min(time, 65504)).astype(np.float16),
        "tracker.worst_position": np.full(len(is_visited), -1, np.int16),
        "label_noise.disputed_histogram": np.zeros_like(arrays["label_noise.row_histogram"]),
        # The new columns are the probability of the targets and the worst position.
        "visited.values": np.pad(arrays["visited.values"], ((0, 0), (0, 2)), constant_values=np.nan),
    }
    arrays, metadata = arrays | new_arrays, metadata | {"tracker.time": time, "tracker.noise_rate_bound": 0.0}
    return _migrate_sampling_format_3(arrays, metadata) if "sampling.window_count" in metadata else (arrays, metadata)


def _migrate_sampling_format_3(arrays: Arrays, metadata: dict[str, Any]) -> StoredValues:
    """Format 4 calibrates several sources of scores, and may score batches before it trains on them."""

    def rename_keys[T](values: dict[str, T]) -> dict[str, T]:
        return {key.replace("predictor.", "calibration.dih."): value for key, value in values.items()}

    return rename_keys(arrays), rename_keys(metadata) | {
        "sampling.kept_share": 1.0,
        "loss.scoring_cost": 1.0,
        "initial_scores": None,
    }


def _migrate_dihcl_format_5(arrays: Arrays, metadata: dict[str, Any]) -> StoredValues:
    """Format 6 records whether sequences can be packed. A run that has checked its padding continues without that."""
    return arrays, metadata | ({"padding.can_pack": False} if metadata.get("padding.check_count") else {})


def _migrate_syllabus_format_2(arrays: Arrays, metadata: dict[str, Any]) -> StoredValues:
    """Format 3 stores the scheduler's settings instead of the whole config, and the reward scaler's own count."""
    metadata = dict(metadata)
    config = metadata.pop("config")
    keys = ("signal", "target_task", "score_every", "step_size", "exploration", "bonus")
    return arrays, {**metadata, **{key: config[key] for key in keys}, "reward_count": metadata["rounds"]}


def _migrate_syllabus_format_4(arrays: Arrays, metadata: dict[str, Any]) -> StoredValues:
    """Format 5 counts fractions of steps, reads scored rows apart from the trained ones, and may have a prior."""
    counts = {
        "spent.steps": arrays["spent.steps"].astype(float),
        "scored_positions": np.zeros_like(arrays["positions"]),
    }
    return arrays | counts, metadata | {"prior": None, "min_probability": None}


# By trainer and source format. A pair that is absent needs no conversion.
MIGRATIONS: frozendict[tuple[str, int], Migration] = frozendict(
    {
        ("DIHCLTrainer", 1): _migrate_dihcl_format_1,
        ("DIHCLTrainer", 2): _migrate_dihcl_format_2,
        ("DIHCLTrainer", 3): _migrate_dihcl_format_3,
        ("DIHCLTrainer", 5): _migrate_dihcl_format_5,
        ("SyllabusTrainer", 2): _migrate_syllabus_format_2,
        ("SyllabusTrainer", 4): _migrate_syllabus_format_4,
    }
)


def migrate(trainer: str, values: StoredValues, source_format: int, target_format: int) -> StoredValues:
    """Return the arrays and metadata of `trainer`, converted from `source_format` to `target_format`."""
    for version in range(source_format, target_format):
        if migration := MIGRATIONS.get((trainer, version)):
            values = migration(*values)
    return values
