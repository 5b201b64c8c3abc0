"""List a directory of images, and decode an image as a viewer shows it."""

import io
import os
import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# Phone cameras reach 200 million pixels, which is above Pillow's own limit.
MAX_IMAGE_PIXELS = 250_000_000
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS)
# Pillow has no decoder for HEIC. Such files are listed, so that they are reported instead of being overlooked.
IMAGE_NAME_PATTERN = re.compile(r"(?i)[^.].*\.(avif|bmp|gif|hei[cf]|jfif|jp2|jpe?g|p[bgp]m|png|tga|tiff?|webp)")


def list_images(directory: str | os.PathLike) -> list[str]:
    """Return the sorted POSIX paths of the images below `directory`, relative to it. Hidden files are omitted.

    The first component of a path is the image's class. An image directly in `directory` has none.
    """

    def raise_error(error: OSError) -> None:
        raise error

    paths = []
    for parent, directory_names, file_names in Path(directory).walk(on_error=raise_error, follow_symlinks=True):
        directory_names[:] = [name for name in directory_names if not name.startswith((".", "__MACOSX", "@eaDir"))]
        prefix = "".join(f"{part}/" for part in parent.relative_to(directory).parts)
        paths += [prefix + name for name in file_names if IMAGE_NAME_PATTERN.fullmatch(name)]
    return sorted(paths)


def load_image(source: str | os.PathLike | bytes, min_size: int | None = None) -> Image.Image:
    """Decode an image to 8-bit RGB, with its EXIF rotation applied and its transparent parts on white.

    Args:
        source: The image's path, or its encoded bytes.
        min_size: If given, a JPEG is decoded at the smallest scale whose sides have at least this many pixels.

    Raises:
        ValueError: The image is unreadable or truncated, or exceeds `MAX_IMAGE_PIXELS`.
    """
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            if min_size:
                image.draft(None, (min_size, min_size))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _convert_to_rgb(image)
    except Image.DecompressionBombError as error:
        raise ValueError(f"the image has more than {MAX_IMAGE_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError("the image is truncated, damaged or in an unsupported format") from error


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F" and np.asarray(image).max() <= 1:
        image = image.point(lambda value: value * 255)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
