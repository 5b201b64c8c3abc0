"""Compare each head's row losses and weighted gradient with the model's loss on single-row batches."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from hf_dihcl import DIHCLTrainer
from hf_dihcl.losses import heads
from toys import (
    FROZEN_SETTINGS,
    Net,
    build_dataset,
    generate_tensors,
    train_trainer,
)
from weighted_steps import assert_weighted_step, train_frozen
from zoo import MODELS, ROW_COUNT, build_bert, build_gpt2, build_llama, build_text_rows, collate_rows


@pytest.mark.parametrize("name", MODELS)
def test_row_loss_equals_model_loss_on_a_single_row(tmp_path, name):
    torch.manual_seed(0)
    model, rows, count_terms = MODELS[name]()
    result = train_frozen(tmp_path, model, rows)
    assert_weighted_step(
        result,
        model,
        [model(**collate_rows([row])).loss for row in rows],
        count_terms and [count_terms(row) for row in rows],
    )


@pytest.mark.parametrize("name", ["single label", "causal language model", "question answering", "regression"])
def test_tuple_outputs(tmp_path, name):
    torch.manual_seed(0)
    model, rows, count_terms = MODELS[name]()
    result = train_frozen(tmp_path, model, rows, lambda rows: {**collate_rows(rows), "return_dict": False})
    assert_weighted_step(
        result,
        model,
        [model(**collate_rows([row])).loss for row in rows],
        count_terms and [count_terms(row) for row in rows],
    )


def test_accumulation_weights_tokens_across_micro_batches(tmp_path):
    model, rows, count_terms = MODELS["causal language model"]()
    result = train_frozen(tmp_path, model, rows, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    assert_weighted_step(
        result, model, [model(**collate_rows([row])).loss for row in rows], [count_terms(row) for row in rows]
    )


def test_chunked_vocabulary_gives_equal_losses_and_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr(heads, "CHUNK_SIZE", 100)
    model, rows, count_terms = MODELS["causal language model"]()
    result = train_frozen(tmp_path, model, rows)
    assert_weighted_step(
        result, model, [model(**collate_rows([row])).loss for row in rows], [count_terms(row) for row in rows]
    )


def test_padding_free_batches(tmp_path):
    model, rows = build_llama(), build_text_rows(lambda ids: ids)
    result = train_frozen(tmp_path, model, rows, hf.DataCollatorWithFlattening())
    assert_weighted_step(
        result, model, [model(**collate_rows([row])).loss for row in rows], [len(row["labels"]) - 1 for row in rows]
    )


@pytest.mark.parametrize("name", ["single label", "causal language model"])
def test_label_smoothing(tmp_path, name):
    model, rows, count_terms = MODELS[name]()
    result = train_frozen(tmp_path, model, rows, label_smoothing_factor=0.2)
    losses = []
    for row in rows:
        batch = collate_rows([row])
        logits, labels = model(**batch).logits, batch["labels"]
        logits, labels = (logits[0, :-1], labels[0, 1:]) if count_terms else (logits, labels)
        losses.append(functional.cross_entropy(logits, labels, label_smoothing=0.2))
    assert_weighted_step(result, model, losses, count_terms and [count_terms(row) for row in rows])


def compute_focal_losses(logits, labels):
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


def compute_row_losses(model, loss_func):
    x, labels = generate_tensors(ROW_COUNT)
    return list(loss_func(model(x)["logits"], labels))


def test_compute_loss_func(tmp_path):
    def compute_loss(outputs, labels, num_items_in_batch):
        return compute_focal_losses(outputs["logits"], labels).sum() / num_items_in_batch

    model = Net()
    result = train_frozen(tmp_path, model, build_dataset(ROW_COUNT), None, {"compute_loss_func": compute_loss})
    assert len(model.batch_indices) == 3
    assert_weighted_step(result, model, compute_row_losses(model, compute_focal_losses))


def test_subclass_overriding_compute_loss(tmp_path):
    class FocalLossTrainer(DIHCLTrainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return compute_focal_losses(model(**inputs)["logits"], labels).mean()

    model = Net()
    result = train_frozen(tmp_path, model, build_dataset(ROW_COUNT), None, {"trainer_class": FocalLossTrainer})
    assert len(model.batch_indices) == 3
    assert_weighted_step(result, model, compute_row_losses(model, compute_focal_losses))


def test_subclass_calling_super_compute_loss(tmp_path):
    class DoubledLossTrainer(DIHCLTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return 2 * super().compute_loss(model, inputs, **kwargs)

    model = Net()
    result = train_frozen(tmp_path, model, build_dataset(ROW_COUNT), None, {"trainer_class": DoubledLossTrainer})
    assert_weighted_step(
        result, model, compute_row_losses(model, lambda *pair: 2 * functional.cross_entropy(*pair, reduction="none"))
    )


def test_class_weights_in_a_subclass_combine_with_row_weights(tmp_path):
    class_weights = torch.tensor([1.0, 5.0, 0.3])

    class ClassWeightedTrainer(DIHCLTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return functional.cross_entropy(model(**inputs)["logits"], inputs["labels"], weight=class_weights)

    model = Net()
    result = train_frozen(tmp_path, model, build_dataset(ROW_COUNT), None, {"trainer_class": ClassWeightedTrainer})
    losses = compute_row_losses(model, nn.CrossEntropyLoss(reduction="none"))
    assert_weighted_step(result, model, losses, class_weights[generate_tensors(ROW_COUNT)[1]].tolist())


class CustomLossNet(Net):
    def __init__(self, loss_func):
        super().__init__()
        self.loss_func = loss_func

    def forward(self, x, labels=None):
        logits = super().forward(x)["logits"]
        return {"logits": logits, **({} if labels is None else {"loss": self.loss_func(self, logits, labels)})}


def test_extra_loss_terms_are_preserved_and_not_weighted(tmp_path):
    model = CustomLossNet(lambda net, logits, labels: functional.cross_entropy(logits, labels) + net.head.weight.norm())
    result = train_frozen(tmp_path, model, build_dataset(ROW_COUNT), None)
    assert_weighted_step(
        result,
        model,
        compute_row_losses(model, nn.CrossEntropyLoss(reduction="none")),
        extra_loss=model.head.weight.norm(),
    )


def test_soft_label_loss_is_attributed_by_batch_index(tmp_path):
    def collate_with_mixup(rows):
        batch = hf.default_data_collator(rows)
        targets = functional.one_hot(batch["labels"], 3).float()
        return {"x": 0.7 * batch["x"] + 0.3 * batch["x"].roll(1, 0), "labels": 0.7 * targets + 0.3 * targets.roll(1, 0)}

    model, rows, losses = Net(), list(build_dataset(ROW_COUNT).remove_columns("note")), []
    result = train_frozen(tmp_path, model, rows, collate_with_mixup)
    for batch in (collate_with_mixup(rows[:4]), collate_with_mixup(rows[4:])):
        losses += [model(batch["x"][[i]], batch["labels"][[i]])["loss"] for i in range(4)]
    assert_weighted_step(result, model, losses)


def build_ctc_case():
    config = MODELS["audio classification"]()[0].config
    config.update({"vocab_size": 6, "ctc_loss_reduction": "sum", "final_dropout": 0.0})
    rows = [{"input_values": torch.randn(120), "labels": torch.randint(1, 6, (3,))} for _ in range(ROW_COUNT)]
    return hf.Wav2Vec2ForCTC(config), rows


def compute_ctc_losses(outputs, inputs):
    log_probs = outputs.logits.log_softmax(-1).transpose(0, 1)
    frame_count, row_count, _ = log_probs.shape
    return functional.ctc_loss(
        log_probs, inputs["labels"], [frame_count] * row_count, [3] * row_count, reduction="none"
    )


def test_row_loss_func_supports_arbitrary_losses(tmp_path):
    model, rows = build_ctc_case()
    losses, gradient = train_frozen(tmp_path, model, rows, trainer_kwargs={"row_loss_func": compute_ctc_losses})
    assert_weighted_step((losses, gradient / 4), model, [model(**collate_rows([row])).loss for row in rows])


def build_loss_only_case():
    model = Net()
    model.register_forward_hook(lambda module, args, outputs: {"loss": outputs["loss"]})
    return model, build_dataset(ROW_COUNT)


def test_ctc_loss_is_split_into_rows(tmp_path):
    model, rows = build_ctc_case()
    losses, gradient = train_frozen(tmp_path, model, rows)
    assert_weighted_step((losses, gradient / 4), model, [model(**collate_rows([row])).loss for row in rows])


def test_custom_loss_inside_the_model_is_split_into_rows(tmp_path):
    model = CustomLossNet(lambda net, logits, labels: compute_focal_losses(logits, labels).mean())
    assert_weighted_step(
        train_frozen(tmp_path, model, build_dataset(ROW_COUNT), None),
        model,
        compute_row_losses(model, compute_focal_losses),
    )


def test_model_that_returns_only_its_loss_is_split_into_rows(tmp_path):
    model, rows = build_loss_only_case()
    result = train_frozen(tmp_path, model, rows, None)
    x, labels = generate_tensors(ROW_COUNT)
    assert_weighted_step(result, model, [model(x[[index]], labels[[index]])["loss"] for index in range(ROW_COUNT)])


def test_non_separable_loss_error_names_row_loss_func(tmp_path):
    model = CustomLossNet(lambda net, logits, labels: compute_focal_losses(logits, labels).norm())
    with pytest.raises(ValueError, match="row_loss_func=row_losses"):
        train_frozen(tmp_path, model, build_dataset(ROW_COUNT), None)


@pytest.mark.parametrize(
    ("row_loss_func", "message"),
    [
        (lambda *pair: compute_ctc_losses(*pair).sum(), r"shape \(4,\)"),
        (lambda *pair: compute_ctc_losses(*pair).detach(), "gradient"),
    ],
)
def test_invalid_row_loss_func_raises(tmp_path, row_loss_func, message):
    with pytest.raises(ValueError, match=message):
        train_frozen(tmp_path, *build_ctc_case(), trainer_kwargs={"row_loss_func": row_loss_func})


def test_flip_hardness_requires_class_predictions(tmp_path):
    model, rows, _ = MODELS["regression"]()
    with pytest.raises(ValueError, match="right or wrong"):
        train_trainer(
            tmp_path, {"hardness": "flip", "budget": 1}, model, rows, trainer_kwargs={"data_collator": collate_rows}
        )


def test_hardness_is_independent_of_sequence_length(tmp_path):
    rows = [
        {"input_ids": ids, "labels": ids}
        for ids in (torch.randint(1, 20, (length,)).tolist() for length in [8, 32] * 16)
    ]
    trainer = train_trainer(
        tmp_path,
        {"budget": 1},
        build_gpt2(initializer_range=0.02),
        rows,
        trainer_kwargs={"data_collator": collate_rows},
        **FROZEN_SETTINGS,
    )
    short_row_hardness, long_row_hardness = torch.tensor(trainer.hardness_table()["dih"][:]).view(-1, 2).mean(0)
    assert long_row_hardness / short_row_hardness == pytest.approx(1, abs=0.05)


def test_row_with_all_labels_ignored_has_zero_hardness(tmp_path):
    rows = build_text_rows(lambda ids: [token % 3 for token in ids])
    for row in rows[:4]:
        row["labels"] = [-100] * len(row["labels"])
    model = build_bert(hf.BertForTokenClassification, num_labels=3)
    table = train_trainer(
        tmp_path, {"budget": 1}, model, rows, trainer_kwargs={"data_collator": collate_rows}, **FROZEN_SETTINGS
    ).hardness_table()
    assert table["dih"][:4] == [0] * 4 and min(table["dih"][4:]) > 0
