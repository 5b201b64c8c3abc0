"""Run by `test_hub.py`, since the Hub client reads its address on import."""

import gc
import sys
from pathlib import Path

import torch

from hf_dihcl.report import build_report
from toys import build_trainer
from zoo import MODELS, collate_rows

gc.freeze()
root = Path(sys.argv[1])


def train_model(name, config=None, **settings):
    model, rows, _ = MODELS["single label"]()
    trainer_kwargs = {"data_collator": collate_rows}
    trainer = build_trainer(
        root / name, config, model, rows * 5, trainer_kwargs=trainer_kwargs, hub_model_id=f"me/{name}", **settings
    )
    trainer.train()
    return trainer


trainer = train_model("manual", save_strategy="epoch")
trainer.save_model(root / "manual" / "final")
build_report(root / "manual").save(root / "manual" / "page.html")
trainer.push_to_hub(tags=["mine"], blocking=False).result()
trainer.push_to_hub(tags=["mine"])
torch.save(trainer.model.eval()(**collate_rows(MODELS["single label"]()[1])).logits.detach(), root / "logits.pt")

push_settings = {"push_to_hub": True, "save_strategy": "epoch", "hub_always_push": True}
train_model("every", **push_settings).save_model()
train_model("last", **push_settings, hub_strategy="checkpoint").save_model(root / "last" / "final")
train_model("all", **push_settings, hub_strategy="all_checkpoints").push_to_hub()
train_model("asked", {"push_scores": True}, **push_settings, hub_strategy="checkpoint").push_to_hub()
