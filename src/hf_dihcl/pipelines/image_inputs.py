"""Image input pipeline: images load as uint8, and each batch is augmented and normalised on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad
from torchvision.transforms import v2

from hf_dihcl.checkpoint.row_checksums import ImmutableRows
from hf_dihcl.data.image_decoding import ImageSource, decode_image

MAX_DECODED_IMAGE_SIZE = 96
MAX_DECODED_BYTES = 4 * 2**30


def collate_identity(batch: Any) -> Any:
    """Return `batch` unchanged, for datasets whose `__getitems__` already collates."""
    return batch


class DecodedImages(torch.utils.data.Dataset, ImmutableRows):
    """Small images in one uint8 tensor of shape `(row_count, image_size, image_size, 3)`.

    Args:
        images: The RGB bytes of each image.
        labels: The class ID of each image.
        image_size: The height and width of the images.
    """

    def __init__(self, images: Sequence[bytes], labels: Sequence[int], image_size: int) -> None:
        self.pixels = torch.frombuffer(bytearray().join(images), dtype=torch.uint8).view(-1, image_size, image_size, 3)
        self.labels = torch.tensor(labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> dict[str, torch.Tensor]:
        return {"pixel_values": self.pixels[index].movedim(-1, -3), "labels": self.labels[index]}

    def __getitems__(self, indices: list[int]) -> dict[str, torch.Tensor]:
        positions = torch.tensor(indices)
        # Indexing with a tensor would copy one byte at a time.
        return {
            "pixel_values": self.pixels.index_select(0, positions).movedim(-1, -3),
            "labels": self.labels[positions],
        }


@dataclass
class RandomCrop:
    """Decodes the training `images` at a batch's `position`s, and crops them to uint8 tensors of one size."""

    images: Sequence[ImageSource]
    image_size: int
    min_crop_area: float

    def __call__(self, rows: dict[str, list[int]]) -> dict[str, list[Any]]:
        crop = v2.Compose([v2.RandomResizedCrop(self.image_size, scale=(self.min_crop_area, 1.0)), v2.PILToTensor()])
        crops = [crop(decode_image(self.images[position])) for position in rows["position"]]
        return {"pixel_values": crops, "labels": rows["labels"]}


@dataclass
class EvaluationTransform:
    """Prepares the evaluation `images` at a batch's `position`s with the model's own processor, as `pipeline` will."""

    images: Sequence[ImageSource]
    processor: Any

    def __call__(self, rows: dict[str, list[int]]) -> dict[str, Any]:
        images = [decode_image(self.images[position]) for position in rows["position"]]
        return {"pixel_values": self.processor(images, return_tensors="pt")["pixel_values"], "labels": rows["labels"]}


@dataclass
class BatchTransform:
    """A forward pre-hook: shifts and mirrors uint8 images in training, then normalises them, channels last."""

    mean: list[float]
    std: list[float]
    max_shift: int
    mirror: bool

    def __call__(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        images = kwargs.get("pixel_values")
        if images is None or images.dtype != torch.uint8:
            return None
        images = images.permute(0, 2, 3, 1)
        if model.training:
            images = self.augment_images(images)
        batch_size, height, width, _ = images.shape
        # Width and channels are merged into one axis, because a last axis of size 3 does not vectorise.
        mean, std = torch.tensor([self.mean, self.std], device=images.device).repeat(1, width)
        images = images.reshape(batch_size, height, -1).float().sub_(255 * mean).div_(255 * std)
        return args, {**kwargs, "pixel_values": images.view(batch_size, height, width, 3).permute(0, 3, 1, 2)}

    def augment_images(self, images: torch.Tensor) -> torch.Tensor:
        """Shift (with zero padding) and flip each of `images`, of shape `(batch_size, height, width, 3)`."""
        batch_size, height, width, _ = images.shape
        device, shift = images.device, self.max_shift
        if shift:
            top, left = torch.randint(2 * shift + 1, (2, batch_size), device=device)
            padded = pad(images, (0, 0, shift, shift, shift, shift)).flatten(2)
            windows = padded.unfold(1, height, 1).unfold(2, 3 * width, 3)
            images = windows[torch.arange(batch_size, device=device), top, left].view(batch_size, height, width, 3)
        if self.mirror:
            images = torch.where(torch.rand(batch_size, 1, 1, 1, device=device) < 0.5, images.flip(2), images)
        return images
