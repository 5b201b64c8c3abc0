"""The user's overrides, callbacks and searches behave as under Trainer, and the outputs describe the run."""

import inspect

import optuna
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import PreTrainedConfig, Trainer, TrainerCallback

from hf_dihcl import DIHCLConfig, DIHCLMixin, DIHCLTrainer
from hf_dihcl.report import build_report
from toys import Net, build_arguments, build_dataset, build_trainer, generate_tensors, train_trainer


class ScaledLoss:
    """Overrides both methods without calling `super()`."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None, scale=1.0):
        self.scales.append(scale)
        return scale * cross_entropy(model(inputs["x"])["logits"], inputs["labels"])

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model.train(), inputs, scale=0.5)
        self.accelerator.backward(loss)
        return loss.detach()


@pytest.mark.parametrize("order", ["mixin first", "override first", "subclass"])
def test_overridden_compute_loss_runs_once_a_pass_with_its_keyword_arguments(tmp_path, order):
    plain_class = type("Plain", (ScaledLoss, Trainer), {})
    bases = {"mixin first": (DIHCLMixin, plain_class), "override first": (ScaledLoss, DIHCLTrainer)}.get(order)
    methods = {} if bases else {name: getattr(ScaledLoss, name) for name in ("compute_loss", "training_step")}
    trainer_class = type("T", bases or (DIHCLTrainer,), {**methods, "scales": []})
    trainer = train_trainer(tmp_path, trainer_class=trainer_class, learning_rate=0.0)
    assert trainer.scales == [0.5] * len(trainer.model.batch_indices)
    x, labels = generate_tensors()
    expected = 0.5 * cross_entropy(Net()(x)["logits"], labels, reduction="none")
    assert list(trainer.hardness_table()["last_loss"]) == pytest.approx(expected.tolist(), rel=1e-5)


def test_methods_are_not_patched_on_the_instance(tmp_path):
    assert not [name for name, value in vars(train_trainer(tmp_path)).items() if inspect.ismethod(value)]


@pytest.mark.parametrize("selection", ["importance", "rand"])
def test_callbacks_see_the_plain_loader_and_only_steps_with_gradients(tmp_path, selection):
    rows, observations = list(build_dataset()), set()

    class Observer(TrainerCallback):
        def on_epoch_end(self, args, state, control, train_dataloader, **kwargs):
            batches = list(train_dataloader)
            observations.add((train_dataloader.dataset is rows, len(batches), *sorted(batches[0])))

        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            observations.add(model.head.weight.grad is not None)

    trainer = train_trainer(tmp_path, {"selection": selection}, data=rows, trainer_kwargs={"callbacks": [Observer]})
    assert observations == {(True, 10, "labels", "x"), True} and sum(trainer.hardness_table()["visits"]) == 96


def test_overridden_get_batch_samples_sees_only_real_batches(tmp_path):
    class CountingTrainer(DIHCLTrainer):
        row_count = 0

        def get_batch_samples(self, *args):
            batches, item_count = super().get_batch_samples(*args)
            self.row_count += sum(len(batch["labels"]) for batch in batches)
            return batches, item_count

    trainer = train_trainer(tmp_path, trainer_class=CountingTrainer, gradient_accumulation_steps=2)
    assert trainer.row_count == sum(map(len, trainer.model.batch_indices)) == pytest.approx(96, abs=4)


def test_own_dataloader_is_sampled_from(tmp_path):
    class OwnLoader(DIHCLTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(
                self.train_dataset.remove_columns("note"), 5, collate_fn=self.data_collator
            )

    trainer = train_trainer(tmp_path, trainer_class=OwnLoader)
    assert trainer.model.batch_indices[0] == [0, 1, 2, 3, 4]
    assert sum(trainer.hardness_table()["visits"]) == pytest.approx(96, abs=4)


def test_trials_do_not_inherit_settings_and_the_best_ones_can_be_set_on_args(tmp_path):
    datasets, config = {"train_dataset": build_dataset(), "eval_dataset": build_dataset(8)}, DIHCLConfig(budget=0.9)
    trainer = DIHCLTrainer(None, build_arguments(tmp_path), model_init=lambda: Net(), dihcl_config=config, **datasets)
    trial_values, configs = iter([{"budget": 0.5, "hardness": "loss"}, {}, {"budget": None}]), []
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    trainer.hyperparameter_search(lambda _: next(trial_values), lambda _: configs.append(trainer.dihcl_config) or 0, 3)
    assert (
        configs == [DIHCLConfig(budget=0.5, hardness="loss"), config, DIHCLConfig()] and trainer.dihcl_config == config
    )
    trainer.args.budget = 0.5
    assert trainer.train().metrics["dihcl/visits"] == 80


@pytest.mark.parametrize("config", [{"budget": 1}, {"budget": None}, {"selection": "rand"}])
def test_early_stopping_is_not_counted_as_a_saving(tmp_path, config):
    class Stop(TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    metrics = build_trainer(tmp_path, config, trainer_kwargs={"callbacks": [Stop]}, num_train_epochs=9).train().metrics
    assert (metrics["dihcl/visits"], metrics["dihcl/plain_visits"], metrics["dihcl/cost"]) == (40, 40, 1)
    assert "<b>0%</b>" in build_report(tmp_path).html


def test_diverged_run_says_so_in_the_log_the_card_and_the_report(tmp_path, caplog):
    class Diverge(TrainerCallback):
        def on_epoch_end(self, args, state, control, model, **kwargs):
            model.head.weight.data.fill_(torch.nan)

    model, output_directory = Net(), tmp_path / "run"
    model.config = PreTrainedConfig()
    train_trainer(output_directory, {}, model, trainer_kwargs={"callbacks": [Diverge]}).create_model_card()
    for text in (caplog.text, (output_directory / "README.md").read_text(), build_report(output_directory).html):
        assert "The run diverged" in text and "in 56 visits" in text


def test_summary_gives_the_saving_or_the_reason_for_none(tmp_path, caplog):
    train_trainer(tmp_path / "a run")
    assert "Skipped 40% of Trainer's row visits" in caplog.text and f"report '{tmp_path}/a run'" in caplog.text
    train_trainer(tmp_path, DIHCLConfig(), num_train_epochs=1)
    assert "Skipped no rows, because no score showed a row to be learnt" in caplog.text
