"""Functions that the user compiles with `fullgraph=True`, which the tracer of the loss must not break."""

from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import Trainer

from toys import Net, build_arguments, build_dataset, flatten_weights, train_trainer

compile_full_graph = partial(torch.compile, backend="eager", fullgraph=True)


def compute_losses(logits, labels):
    return -logits.log_softmax(1).gather(1, labels[:, None])[:, 0]


def compute_focal_losses(logits, labels):
    losses = cross_entropy(logits, labels, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


class FunctionalNet(Net):
    def __init__(self, loss_function, activation=torch.tanh):
        super().__init__()
        torch.compiler.reset()
        self.loss_function, self.activation = loss_function, activation

    def forward(self, x, labels):
        logits = self.head(self.activation(self.body(x[:, 1:])))
        return {"loss": self.loss_function(logits, labels), "logits": logits}


def build_compiled_loss_model(compute_row_losses):
    return FunctionalNet(compile_full_graph(lambda *args: compute_row_losses(*args).mean()))


def build_compiled_activation_model():
    return FunctionalNet(lambda *args: compute_focal_losses(*args).mean(), compile_full_graph(lambda x: x * x.tanh()))


@pytest.mark.parametrize(
    ("build_model", "row_loss_func"),
    [
        (partial(build_compiled_loss_model, compute_losses), None),
        (build_compiled_activation_model, None),
        (
            partial(build_compiled_loss_model, compute_focal_losses),
            lambda outputs, inputs: compute_focal_losses(outputs["logits"], inputs["labels"]),
        ),
    ],
    ids=["standard loss", "activation", "custom loss"],
)
def test_weights_are_trainers(tmp_path, build_model, row_loss_func):
    plain = Trainer(build_model(), build_arguments(tmp_path), train_dataset=build_dataset())
    plain.train()
    trainer = train_trainer(tmp_path, {"budget": 1}, build_model(), trainer_kwargs={"row_loss_func": row_loss_func})
    torch.testing.assert_close(flatten_weights(trainer.model), flatten_weights(plain.model))
    assert set(trainer.hardness_table()["visits"]) == {4}


def test_custom_loss_asks_for_row_loss_func(tmp_path):
    with pytest.raises(ValueError, match="row_loss_func"):
        train_trainer(tmp_path, model=build_compiled_loss_model(compute_focal_losses))
