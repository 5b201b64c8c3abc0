"""Classification and regression of texts and pairs of texts."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from hf_dihcl.data.arguments import Task
from hf_dihcl.data.training_data import Rows, TrainingData
from hf_dihcl.pipelines.arguments import ModelArguments
from hf_dihcl.pipelines.job import Job
from hf_dihcl.pipelines.label_order import adopt_label_order, build_label_maps
from hf_dihcl.pipelines.metrics import METRICS
from hf_dihcl.pipelines.tokenization import build_dataset, cut_texts, limit_length, load_tokenizer

PROBLEM_TYPES = {
    Task.TEXT_CLASSIFICATION: "single_label_classification",
    Task.MULTI_LABEL: "multi_label_classification",
    Task.REGRESSION: "regression",
}


def prepare_text_job(data: TrainingData, args: ModelArguments) -> Job:
    """Tokenize the splits of `data`, and describe the sequence classifier for them."""
    name = args.model_name_or_path
    config, tokenizer = AutoConfig.from_pretrained(name), load_tokenizer(name)
    max_length, has_regression_head = limit_length(args.max_seq_length, tokenizer, config), config.num_labels == 1
    adopt_label_order(data, config)
    config.update(build_label_maps(data.class_names or [data.columns["label"]]))
    config.update({"problem_type": PROBLEM_TYPES[data.task], "pad_token_id": tokenizer.pad_token_id})

    def encode_batch(rows: Rows) -> dict[str, Any]:
        texts = {role: cut_texts(rows[role], max_length) for role in ("text", "text_pair") if role in rows}
        labels: Any = rows["label"]
        if data.task == Task.MULTI_LABEL:
            vectors = np.zeros((len(labels), len(data.class_names)), np.float32)
            for vector, class_ids in zip(vectors, labels, strict=True):
                vector[class_ids] = 1
            labels = list(vectors)
        tokens = tokenizer(**texts, truncation=True, max_length=max_length)
        return {**texts, **{key: pa.array(ids, pa.list_(pa.int32())) for key, ids in tokens.items()}, "labels": labels}

    def build_model() -> Any:
        model = AutoModelForSequenceClassification.from_pretrained(
            name, config=config, ignore_mismatched_sizes=True, dtype=torch.float32
        )
        # Many classifiers accept `num_items_in_batch` and ignore it, and Trainer then overstates accumulated losses.
        model.accepts_loss_kwargs = False
        if data.task == Task.REGRESSION and not has_regression_head:
            _scale_head(model, np.array(data.splits["train"]["label"]))
        return model

    datasets = {split: build_dataset(rows, encode_batch) for split, rows in data.splits.items()}
    lengths = pc.list_value_length(datasets["train"].data.column("input_ids")).to_numpy()
    if long_count := int((lengths == max_length).sum()):
        data.notes.append(f"{long_count:,} training rows are cut to {max_length} tokens (see --max_seq_length)")
    trainer_kwargs = {"processing_class": tokenizer, "compute_metrics": METRICS[data.task][0].compute_metrics}
    return Job(data, datasets, build_model, trainer_kwargs)


@torch.no_grad()
def _scale_head(model: Any, targets: np.ndarray) -> None:
    """Start a new head at the targets' mean and scale, which steps of a learning rate's size would never reach."""
    heads = [module for module in model.modules() if isinstance(module, torch.nn.Linear) and module.out_features == 1]
    for head in heads[-1:]:
        head.weight.mul_((targets.std() or 1) / head.weight.norm())
        if head.bias is not None:
            head.bias.fill_(targets.mean())
