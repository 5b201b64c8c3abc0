"""The same runs under each kind of parallelism, on the CPU. Under torchrun, it writes them to `sys.argv[1]`."""

import gc
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from transformers.distributed import DistributedConfig

from hf_dihcl import DIHCLConfig, DIHCLTrainer, SyllabusConfig, SyllabusMixin, SyllabusTrainer
from toys import FROZEN_SETTINGS, build_arguments
from zoo import SMALL_SIZES, build_llama, collate_rows

# Trainer can neither save nor resume the optimizer of a model that `from_pretrained` has sharded.
LOAD_TIME_SIZES = {"loaded_fsdp2": {"fsdp_size": 2}, "tensor": {"fsdp_size": 2, "tp_size": 2}}
DEEPSPEED_SCHEDULER = {
    "type": "WarmupLR",
    "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"},
}


def build_rows(row_count=64):
    """Return rows of unequal lengths. Three in four repeat one token, and are learnt within an epoch."""
    rng = np.random.default_rng(0)
    texts = [[3] * (4 + i % 5) if i % 4 else rng.integers(4, 20, 4 + i % 5).tolist() for i in range(row_count)]
    return [{"input_ids": ids, "labels": ids} for ids in texts]


def build_mixtral():
    settings = {"num_key_value_heads": 2, "num_local_experts": 4, "output_router_logits": True, "use_cache": False}
    return hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=20, router_aux_loss_coef=0.1, **SMALL_SIZES, **settings))


def save_initial_model(directory):
    torch.manual_seed(0)
    build_llama().save_pretrained(directory / "model")


class Setup:
    """Builds trainers for one name: single, ddp, fsdp2, loaded_fsdp2, tensor, or zero and a stage."""

    def __init__(self, name, directory):
        self.name, self.directory = name, directory

    def build_trainer(self, trainer_class, run_name, model=None, deepspeed_config=None, kwargs=None, **settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"):
            os.environ.pop(name, None)
        # One process accumulates the batches that two would share.
        accumulation_steps = 4 if self.name == "single" else 2
        defaults = {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": accumulation_steps,
            "logging_steps": 1,
        }
        settings = defaults | {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 0.02} | settings
        if self.name in LOAD_TIME_SIZES:
            settings["save_strategy"] = "no"
        if self.name == "fsdp2":
            settings |= {"fsdp": True, "fsdp_config": {"version": 2}}
        if self.name.startswith("zero"):
            settings |= self.get_deepspeed_settings(deepspeed_config or {})
        args = build_arguments(self.directory / self.name / run_name, **settings)
        if self.name in ("fsdp2", "tensor"):  # Accelerate shards only for this type. The device stays the CPU.
            args.distributed_state.distributed_type = DistributedType.MULTI_GPU
        kwargs = {"data_collator": collate_rows, "train_dataset": build_rows()} | (kwargs or {})
        trainer = trainer_class(model=model or self.load_model(), args=args, **kwargs)
        trainer.remove_callback(hf.PrinterCallback)
        return trainer

    def get_deepspeed_settings(self, config):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed.ops

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
        PartialState(cpu=True).distributed_type = DistributedType.DEEPSPEED
        names = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        zero = {"stage": int(self.name[-1]), "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        return {
            "deepspeed": dict.fromkeys(names, "auto") | {"zero_optimization": zero} | config,
            "use_cpu": False,
            "dataloader_pin_memory": False,
            "accelerator_config": {"use_configured_state": True},
        }

    def load_model(self):
        sizes = LOAD_TIME_SIZES.get(self.name)
        options = {"distributed_config": DistributedConfig(**sizes)} if sizes else {}
        return hf.LlamaForCausalLM.from_pretrained(self.directory / "model", **options)

    def describe_run(self, trainer, checkpoint=None):
        metrics = trainer.train(checkpoint and str(self.directory / self.name / checkpoint)).metrics
        groups = trainer.optimizer.param_groups
        is_sharded = any(isinstance(parameter, DTensor) for group in groups for parameter in group["params"])
        assert is_sharded == (self.name in ("fsdp2", "loaded_fsdp2", "tensor"))
        assert (type(trainer.model_wrapped).__name__ == "DeepSpeedEngine") == self.name.startswith("zero")
        logs = [log for log in trainer.state.log_history if "loss" in log]
        trainer.model_wrapped.eval()
        with torch.no_grad():  # the outputs depend on every weight, wherever it is stored
            logits = trainer.model_wrapped(input_ids=torch.arange(20)[None]).logits
        return {
            "logits": (logits.full_tensor() if isinstance(logits, DTensor) else logits).flatten().tolist(),
            "losses": [log["loss"] for log in logs],
            "learning_rates": [log["learning_rate"] for log in logs],
            "visits_saved": metrics.get("dihcl/visits_saved"),
            "table": trainer.hardness_table().to_dict() if isinstance(trainer, DIHCLTrainer) else None,
            "syllabus": trainer.syllabus() if isinstance(trainer, SyllabusTrainer) else None,
        }

    def run_default_engine(self, checkpoint=None):
        saving = {} if checkpoint else {"save_strategy": "steps", "save_steps": 19}
        return self.describe_run(self.build_trainer(DIHCLTrainer, "engine", **saving), checkpoint)

    def run_resumed_engine(self):
        return self.run_default_engine("engine/checkpoint-19")

    def run_padding_free(self):
        kwargs = {"data_collator": hf.DataCollatorWithFlattening(), "dihcl_config": DIHCLConfig(budget=1)}
        return self.describe_run(self.build_trainer(DIHCLTrainer, "flat", kwargs=kwargs, num_train_epochs=1))

    def run_syllabus(self, signal=None, checkpoint=None, target_task=None):
        rows = build_rows(256)
        tasks = {"hard": rows[::4], "easy": rows[1::4]}
        options = {"score_every": 1, "step_size": 0.3} if signal or target_task else {"mix_tasks": True}
        config = SyllabusConfig(signal=signal, target_task=target_task, **options)
        saving = {} if checkpoint or signal or target_task else {"save_strategy": "steps", "save_steps": 9}
        kwargs = {"train_dataset": tasks, "syllabus_config": config}
        trainer = self.build_trainer(SyllabusTrainer, "syllabus", kwargs=kwargs, max_steps=16, **saving)
        return self.describe_run(trainer, checkpoint)

    def run_resumed_syllabus(self):
        return self.run_syllabus(checkpoint="syllabus/checkpoint-9")

    def run_targeted_syllabus(self):
        return self.run_syllabus(target_task="hard")

    def run_prediction_gain(self):
        return self.run_syllabus("spg")

    def run_gradient_gain(self):
        return self.run_syllabus("gpg")

    def run_both_mixins(self):
        rows, trainer_class = build_rows(), type("Mixed", (SyllabusMixin, DIHCLTrainer), {})
        kwargs = {"train_dataset": {"first": rows[:32], "second": rows[32:]}}
        return self.describe_run(self.build_trainer(trainer_class, "both", kwargs=kwargs))

    def run_experts(self):
        losses = []
        for trainer_class in (hf.Trainer, DIHCLTrainer):
            torch.manual_seed(0)
            losses.append(self.describe_run(self.build_trainer(trainer_class, "moe", build_mixtral(), max_steps=3)))
        return [each["losses"] for each in losses]

    def run_engine_schedule(self):
        settings = {"deepspeed_config": {"scheduler": DEEPSPEED_SCHEDULER}, "max_steps": 12, "warmup_steps": 99}
        kwargs = {"dihcl_config": DIHCLConfig(budget=0.6)}
        plain = self.describe_run(self.build_trainer(hf.Trainer, "schedule", **settings))
        return [plain, self.describe_run(self.build_trainer(DIHCLTrainer, "schedule", kwargs=kwargs, **settings))]

    def run_two_schedules(self):
        kwargs = {"dihcl_config": DIHCLConfig(budget=1, episodes=[2, 4], episode_final_learning_rate=0.01)}
        self.build_trainer(DIHCLTrainer, "cosine", None, {"scheduler": DEEPSPEED_SCHEDULER}, kwargs).train()

    def run_unreadable_loss(self):
        return self.train_with_custom_loss(lambda trainer, losses: losses[0] + losses[1])

    def run_gathering_loss(self):
        return self.train_with_custom_loss(lambda trainer, x: (trainer.accelerator.gather(x.detach()), x.mean())[1])

    def train_with_custom_loss(self, reduce_losses):
        """The second process's first batch has no labels, so it cannot identify the loss when the first does."""

        class SquaredLossTrainer(DIHCLTrainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                logits = model(input_ids=inputs["input_ids"]).logits[:, :-1]
                losses = cross_entropy(logits.mT, inputs["labels"][:, 1:], reduction="none").square().mean(1)
                return reduce_losses(self, losses)

        rows = build_rows(8)
        for row in rows[2:4]:
            row["labels"] = [-100] * len(row["labels"])
        trainer = self.build_trainer(SquaredLossTrainer, "custom", kwargs={"train_dataset": rows}, **FROZEN_SETTINGS)
        return trainer.train().global_step


COMMON_RUNS = ["default_engine", "resumed_engine", "padding_free"]
COMMON_RUNS += ["syllabus", "resumed_syllabus", "targeted_syllabus", "prediction_gain", "gradient_gain"]
EXTRA_RUNS = {
    "single": ["both_mixins"],
    "ddp": ["both_mixins", "unreadable_loss", "gathering_loss"],
    "zero1": ["experts", "engine_schedule", "two_schedules"],
    "zero2": ["experts"],
    **dict.fromkeys(["fsdp2", "zero3"], ["both_mixins", "experts"]),
}


def collect_results(setup):
    """Return each run's result, or the message of its `ValueError`."""
    results = {}
    for name in COMMON_RUNS + EXTRA_RUNS.get(setup.name, []):
        try:
            results[name] = getattr(setup, f"run_{name}")()
        except ValueError as error:
            results[name] = str(error)
    return results


if __name__ == "__main__":
    gc.freeze()
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for setup_name in sys.argv[2:]:
        setup_results = collect_results(Setup(setup_name, Path(sys.argv[1])))
        Path(sys.argv[1], f"{setup_name}-{dist.get_rank()}.json").write_text(json.dumps(setup_results))
    dist.destroy_process_group()
