"""Run by `test_distributed.py` under torchrun. Each process writes its results to the directory `sys.argv[1]`."""

import gc
import json
import sys
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, GradientState

import layered_models
from hf_dihcl.sampling import cost_model
from topics import TopicNet, build_topic_dataset
from toys import (
    FROZEN_SETTINGS,
    GradientRecorder,
    Net,
    build_dataset,
    build_trainer,
    flatten_weights,
    select_first_rows,
)
from zoo import MODELS, collate_rows

output_directory = Path(sys.argv[1])
results = {}
gc.freeze()


def collate_with_extra_padding(rows):
    return {
        name: x if name == "labels" else torch.nn.functional.pad(x, (0, 20)) for name, x in collate_rows(rows).items()
    }


def train_and_record(name, *args, checkpoint=None, **kwargs):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    recorder = GradientRecorder()
    trainer = build_trainer(output_directory / name, *args, **{"per_device_train_batch_size": 2, **kwargs})
    trainer.add_callback(recorder)
    trainer.train(checkpoint and str(output_directory / checkpoint))
    results[name] = {
        "world_size": trainer.args.world_size,
        "table": trainer.hardness_table().to_dict(),
        "trimmed_share": trainer.state.log_history[-1].get("dihcl/trimmed_padding_share"),
        "metrics": trainer.state.log_history[-1],
        "weights": flatten_weights(trainer.model).tolist(),
        "batch_indices": getattr(trainer.model, "batch_indices", None),
        "gradient": recorder.steps[-1].tolist(),
    }
    return trainer


train_and_record("even")
train_and_record("unmerged steps", {"merge_steps": False}, per_device_train_batch_size=4)
train_and_record("rows in a list", data=list(build_dataset()))
train_and_record(
    "one row a batch", {"merge_steps": False}, per_device_train_batch_size=1, gradient_accumulation_steps=4
)
cost_model.CPU_OVERHEADS = cost_model.DeviceOverheads(1, 0, 0, 1)
for name, config, settings in [
    ("padding kept", {"budget": 1}, {}),
    ("padding removed", {"budget": None, "min_share": 1}, {}),
    ("rebalanced", {}, {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 2}),
]:
    torch.manual_seed(0)
    model, rows, _ = MODELS["single label"]()
    trainer_kwargs = {"data_collator": collate_with_extra_padding}
    train_and_record(name, config, model, rows * 4, trainer_kwargs=trainer_kwargs, **FROZEN_SETTINGS | settings)
for name, config in [("unpacked", {"budget": 1}), ("packed", {"budget": None, "min_share": 1})]:
    torch.manual_seed(0)
    settings = {"trainer_kwargs": {"data_collator": collate_rows}, "per_device_train_batch_size": 8}
    train_and_record(
        name, config, layered_models.build_model(), layered_models.build_rows(), **FROZEN_SETTINGS | settings
    )
train_and_record("split", per_device_train_batch_size=4, accelerator_config={"split_batches": True})
train_and_record("dispatched", accelerator_config={"dispatch_batches": True})
for name, checkpoint in [("padded", None), ("resumed", "padded/checkpoint-7")]:
    settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 7}
    train_and_record(name, {"diversity": True}, Net(dropout=0.3), build_dataset(41), checkpoint=checkpoint, **settings)
train_and_record("scored", {"selection": "spl"}, data=build_dataset(41))
for name, settings in [("weighted", {}), ("weighted bf16", {"bf16": True})]:
    torch.manual_seed(0)
    model, rows, _ = MODELS["causal language model"]()
    settings |= {"num_train_epochs": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    trainer = train_and_record(
        name,
        {"selection": select_first_rows, "budget": 0.75},
        model,
        rows,
        trainer_kwargs={"data_collator": collate_rows},
        **FROZEN_SETTINGS | settings,
    )
for name, settings, checkpoint in [
    ("stream", {}, None),
    ("resumed stream", {}, "stream/checkpoint-23"),
    ("sharded stream", {"accelerator_config": {"dispatch_batches": False}}, None),
]:
    stream = build_topic_dataset(603).to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=20)
    settings |= {"max_steps": 60, "per_device_train_batch_size": 8, "learning_rate": 0.2}
    settings |= {"save_strategy": "steps", "save_steps": 23, "trainer_kwargs": {"data_collator": collate_rows}}
    config = {"budget": None, "id_column": "uid", "trim_padding": False}
    trainer = train_and_record(name, config, TopicNet(0.1), stream, checkpoint=checkpoint, **settings)

(output_directory / f"rank-{trainer.args.process_index}.json").write_text(json.dumps(results))
