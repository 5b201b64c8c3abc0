"""Decode every image once before training, to find the unreadable ones and to make later reads cheap."""

import atexit
import statistics
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from hf_dihcl.data.images import load_image
from hf_dihcl.data.progress import track_progress
from hf_dihcl.data.sources import DatasetImage
from hf_dihcl.data.training_data import TrainingData

type ImageSource = str | DatasetImage
SIZE_SAMPLE_COUNT = 5


def decode_image(source: ImageSource, min_size: int | None = None) -> Image.Image:
    """Decode the image of a row, as `load_image` does."""
    return load_image(source.read() if isinstance(source, DatasetImage) else source, min_size)


def estimate_image_size(data: TrainingData) -> int:
    """Return the median shorter side, in pixels, of a few training images. Above 512 it is only a lower bound."""
    images, sizes = data.splits["train"]["image"], []
    for source in images[:: max(len(images) // SIZE_SAMPLE_COUNT, 1)]:
        with suppress(ValueError):
            sizes.append(min(decode_image(source, 512).size))
    return statistics.median_high(sizes or [512])


def decode_to_pixels(data: TrainingData, image_size: int) -> None:
    """Replace each image with the RGB bytes of its central square, resized to `image_size`."""

    def convert_image(source: ImageSource) -> bytes:
        image, size = decode_image(source, image_size), (image_size, image_size)
        return (image if image.size == size else ImageOps.fit(image, size, Image.Resampling.BILINEAR)).tobytes()

    _convert_images(data, convert_image, map)


def downscale_images(data: TrainingData, min_size: int, thread_count: int) -> None:
    """Replace each image whose sides exceed `min_size` with a temporary copy whose shorter side has that length."""
    directory = tempfile.TemporaryDirectory(prefix="hf-dihcl-images-")
    atexit.register(directory.cleanup)

    def convert_image(source: ImageSource) -> ImageSource:
        if min((image := decode_image(source, min_size)).size) < min_size:
            return source
        path = str(Path(directory.name, f"{uuid.uuid4().hex}.jpg"))
        ImageOps.cover(image, (min_size, min_size), Image.Resampling.BILINEAR).save(path, quality=95, subsampling=0)
        return path

    with ThreadPoolExecutor(thread_count) as executor:
        _convert_images(data, convert_image, lambda *args: executor.map(*args, buffersize=4 * thread_count))


def _convert_images(data: TrainingData, convert_image: Callable[[ImageSource], Any], map_function: Callable) -> None:
    def try_to_convert(source: ImageSource) -> tuple[Any, str | None]:
        try:
            return convert_image(source), None
        except ValueError as error:
            return None, str(error)

    for split, rows in list(data.splits.items()):
        outcomes = map_function(try_to_convert, rows["image"])
        results = list(track_progress(outcomes, f"Reading {split} images", "image", len(rows["image"])))
        rows["image"] = [image for image, _ in results]
        data.leave_out(split, [reason for _, reason in results])
