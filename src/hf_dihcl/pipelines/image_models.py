"""Build a timm or transformers image classifier with the processor that `pipeline` will load for it."""

from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageClassification,
    TimmWrapperConfig,
    TimmWrapperImageProcessor,
)

import hf_dihcl.models  # noqa: F401  (registers the small-image networks with timm)
from hf_dihcl.pipelines.image_inputs import MAX_DECODED_IMAGE_SIZE
from hf_dihcl.pipelines.label_order import build_label_maps


class ImageModel:
    """The configuration and preprocessing of an image classifier.

    Args:
        name: A Hub model, a local directory, or a timm architecture, which is always randomly initialised.
        from_scratch: Whether to initialise randomly instead of loading the pretrained weights.
        image_size: The input's height and width. If None, a timm architecture uses `source_size` for small images
            and 224 otherwise, and any other model uses its configured size.
        source_size: The shorter side of the dataset's images, in pixels.

    Attributes:
        mean: The mean of each channel, for values in [0, 1]. `std` is the standard deviation.
    """

    def __init__(self, name: str, from_scratch: bool, image_size: int | None, source_size: int) -> None:
        self.name, self.from_scratch = name, from_scratch or is_timm_architecture(name)
        if is_timm_architecture(name):
            image_size = image_size or (source_size if source_size <= MAX_DECODED_IMAGE_SIZE else 224)
            self.config = TimmWrapperConfig(architecture=name, pretrained_cfg={"mean": [0.5] * 3, "std": [0.25] * 3})
        else:
            self.config = AutoConfig.from_pretrained(name)
        if isinstance(self.config, TimmWrapperConfig):
            processor = _build_timm_processor(self.config, image_size)
            mean, std = processor.data_config["mean"], processor.data_config["std"]
        else:
            processor = _build_transformers_processor(name, self.config, image_size)
            mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
        self.processor, self.mean, self.std = processor, list(mean), list(std)
        sample = processor(Image.new("RGB", (source_size, source_size)), return_tensors="pt")
        self.image_size: int = sample["pixel_values"].shape[-1]

    def build_model(self, class_names: list[str]) -> Any:
        """Return a new classifier, whose input has shape `(batch_size, 3, image_size, image_size)`."""
        config, is_timm = self.config, isinstance(self.config, TimmWrapperConfig)
        config.update(build_label_maps(class_names) | ({"label_names": class_names} if is_timm else {}))
        if not self.from_scratch:
            return AutoModelForImageClassification.from_pretrained(
                self.name, config=config, ignore_mismatched_sizes=True, dtype=torch.float32
            )
        model = AutoModelForImageClassification.from_config(config)
        if is_timm:
            # The wrapper re-initialises every layer as if it were a transformer's, so restore timm's initialisation.
            options = {"num_classes": len(class_names), **(config.model_args or {})}
            model.timm_model.load_state_dict(timm.create_model(config.architecture, **options).state_dict())
        return model


def is_timm_architecture(name: str) -> bool:
    """Return whether `name` is a bare timm name, instead of a Hub model or a directory."""
    return "/" not in name and timm.is_model(name) and not Path(name, "config.json").exists()


def _build_timm_processor(config: Any, image_size: int | None) -> Any:
    if image_size:
        crop_fraction = 1.0 if image_size <= MAX_DECODED_IMAGE_SIZE else 0.875
        config.pretrained_cfg.update(
            input_size=[3, image_size, image_size], crop_pct=crop_fraction, interpolation="bilinear"
        )
        if getattr(timm.get_pretrained_cfg(config.architecture), "fixed_input_size", False):
            config.model_args = {**(config.model_args or {}), "img_size": image_size}
    return TimmWrapperImageProcessor(pretrained_cfg=config.pretrained_cfg, architecture=config.architecture)


def _build_transformers_processor(name: str, config: Any, image_size: int | None) -> Any:
    processor = AutoImageProcessor.from_pretrained(name)
    if not image_size:
        return processor
    if hasattr(config, "image_size"):
        config.image_size = image_size
    sizes = {
        key: dict.fromkeys(dict(size), image_size) for key in ("size", "crop_size") if (size := getattr(processor, key))
    }
    return AutoImageProcessor.from_pretrained(
        name, **sizes, **({"crop_pct": 1.0} if hasattr(processor, "crop_pct") else {})
    )
