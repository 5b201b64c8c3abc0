import numpy as np
import pytest
from PIL import Image

from hf_dihcl.data import images
from hf_dihcl.data.images import list_images, load_image


def test_listing_omits_hidden_files_and_other_formats(tmp_path):
    names = ["a/day/1.JPG", "a/2.png", "loose.gif", "b/3.heic", "a/._2.png", ".cache/4.png", "a/Thumbs.db"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list_images(tmp_path) == sorted(names[:4])


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_sixteen_bit_grey_is_scaled(tmp_path, suffix):
    Image.fromarray(np.array([[50_000, 10_000]], np.uint16)).save(tmp_path / f"a.{suffix}")
    assert np.asarray(load_image(tmp_path / f"a.{suffix}")).tolist() == [[[195] * 3, [39] * 3]]


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_transparent_pixels_become_white(tmp_path, mode):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([0, 200, 0, 200, 0, 0])
    image.info["transparency"] = 0
    image.convert(mode).save(tmp_path / "a.png")
    assert np.asarray(load_image(tmp_path / "a.png")).tolist() == [[[255] * 3, [200, 0, 0]]]


def test_jpeg_is_decoded_at_reduced_scale_and_rotated(tmp_path):
    exif_data = Image.Exif()
    exif_data[0x0112] = 6
    Image.new("RGB", (800, 400)).save(tmp_path / "a.jpg", exif=exif_data)
    assert load_image((tmp_path / "a.jpg").read_bytes(), min_size=90).size == (100, 200)


def test_truncated_and_oversized_images_are_refused(tmp_path, monkeypatch):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.jpg")
    with pytest.raises(ValueError, match="truncated"):
        load_image((tmp_path / "a.jpg").read_bytes()[:-100])
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 4000)
    with pytest.raises(ValueError, match="more than 4,000 pixels"):
        load_image(tmp_path / "a.jpg")
