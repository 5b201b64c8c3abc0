"""Keep the class IDs of a checkpoint whose head was trained on the data's classes."""

from typing import Any

from hf_dihcl.data.labels import normalize_label
from hf_dihcl.data.training_data import TrainingData


def adopt_label_order(data: TrainingData, config: Any) -> None:
    """Give each class of `data` that the checkpoint's `config` names its ID there, if the checkpoint's head is kept.

    The head is kept if it has as many classes as `data`, or if `data` has at least half of them and no other.
    """
    stored_names = [str(config.id2label[index]) for index in sorted(config.id2label or {})]
    exact_ids = {name: index for index, name in enumerate(stored_names)}
    folded_ids = {normalize_label(name).casefold(): index for index, name in enumerate(stored_names)}
    id_by_index = {
        index: stored_id
        for index, name in enumerate(data.class_names)
        if (stored_id := exact_ids.get(name, folded_ids.get(name.casefold()))) is not None
    }
    class_count, matched_ids = len(data.class_names), set(id_by_index.values())
    is_subset = len(stored_names) <= 2 * len(matched_ids) and len(matched_ids) == class_count
    if not matched_ids or len(matched_ids) < len(id_by_index) or not (is_subset or class_count == len(stored_names)):
        return
    free_ids = (index for index in range(len(stored_names)) if index not in matched_ids)
    for index, name in enumerate(data.class_names):
        if index not in id_by_index:
            id_by_index[index] = next(free_ids)
            stored_names[id_by_index[index]] = name
    data.reorder_classes(stored_names, [id_by_index[index] for index in range(class_count)])


def build_label_maps(class_names: list[str]) -> dict[str, Any]:
    """Return the `id2label` and `label2id` of a model's config."""
    return {"id2label": dict(enumerate(class_names)), "label2id": {name: i for i, name in enumerate(class_names)}}
