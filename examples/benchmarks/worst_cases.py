"""Trainers on which the swap can save nothing: small models, one epoch, and rows of one length."""

from functools import partial

import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    BertForTokenClassification,
    BertLMHeadModel,
    Trainer,
    TrainingArguments,
)

from .harness import Perceptron

STEP_COUNT, TOKEN_COUNT, CLASS_COUNT = 100, 20, 10


class FocalClassifier(BertForSequenceClassification):
    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(input_ids, attention_mask).logits
        losses = cross_entropy(logits, labels, reduction="none")
        return {"loss": ((1 - (-losses).exp()) ** 2 * losses).mean(), "logits": logits}


def compute_weighted_loss(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs.logits, labels, torch.linspace(1, 2, CLASS_COUNT, device=labels.device))


def build_quiet_trainer(model, rows, output_directory, compute_loss_func=None, **settings) -> Trainer:
    settings |= {"save_strategy": "no", "disable_tqdm": True, "use_cpu": not torch.cuda.is_available()}
    args = TrainingArguments(output_directory, **settings)
    return Trainer(model, args, train_dataset=rows, compute_loss_func=compute_loss_func)


def build_perceptron_trainer(row_count, output_directory, is_list=True, num_train_epochs=1) -> Trainer:
    """The rows of a list are hashed once, and those of a dataset class at every visit."""
    model = Perceptron(torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, CLASS_COUNT))
    rows = [{"pixel_values": x, "labels": int(x[:CLASS_COUNT].argmax())} for x in torch.randn(row_count, 784)]
    rows = rows if is_list else torch.utils.data.Subset(rows, range(row_count))
    settings = {"per_device_train_batch_size": 64, "num_train_epochs": num_train_epochs}
    return build_quiet_trainer(model, rows, output_directory, **settings)


def define_case(model_class, label_shape=(), batch_size=32, compute_loss_func=None, row_count=None):
    """Return a function from an output directory to the plain `Trainer` of BERT-tiny's shape, on random labels."""

    def build_trainer(output_directory: str) -> Trainer:
        sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = BertConfig(num_labels=CLASS_COUNT, is_decoder=model_class is BertLMHeadModel, **sizes)
        ids = torch.randint(1, config.vocab_size, (row_count or STEP_COUNT * batch_size, TOKEN_COUNT))
        labels = torch.randint(CLASS_COUNT, (len(ids), *label_shape))
        rows = Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels})
        rows = rows.shuffle(0) if row_count else rows
        settings = {"per_device_train_batch_size": batch_size, "max_steps": STEP_COUNT}
        return build_quiet_trainer(model_class(config), rows, output_directory, compute_loss_func, **settings)

    return build_trainer


WORST_CASES = {
    "perceptron": partial(build_perceptron_trainer, 60_000),
    "perceptron_dataset_class": partial(build_perceptron_trainer, 60_000, is_list=False),
    "perceptron_ten_steps": partial(build_perceptron_trainer, 640),
    "classes": define_case(BertForSequenceClassification),
    "class_weights": define_case(BertForSequenceClassification, compute_loss_func=compute_weighted_loss),
    "focal_loss_in_model": define_case(FocalClassifier),
    "token_classes": define_case(BertForTokenClassification, (TOKEN_COUNT,)),
    "large_dataset": define_case(BertForTokenClassification, (TOKEN_COUNT,), row_count=10**6),
    "language_model": define_case(BertLMHeadModel, (TOKEN_COUNT,), batch_size=8),
}
