from functools import partial

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from hf_dihcl.data.arguments import DataArguments
from hf_dihcl.data.loading import load_training_data
from hf_dihcl.pipelines.arguments import ModelArguments
from hf_dihcl.pipelines.image import prepare_image_job
from hf_dihcl.pipelines.image_inputs import BatchTransform
from hf_dihcl.pipelines.image_models import ImageModel
from hf_dihcl.pipelines.job import Job
from toys import build_arguments, build_dataset


@pytest.mark.parametrize("image_size", [32, 100], ids=["in memory", "streamed"])
def test_unreadable_image_is_left_out_and_rows_keep_their_paths(tmp_path, image_size):
    levels = {f"{name}/{index}.jpg": base + 20 * index for name, base in (("a", 10), ("b", 150)) for index in range(3)}
    for path, level in levels.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        Image.new("L", (900, 600), level).save(tmp_path / path)
    (tmp_path / "a/1.jpg").write_bytes((tmp_path / "a/1.jpg").read_bytes()[:-100])
    del levels["a/1.jpg"]
    data = load_training_data(DataArguments(str(tmp_path)))
    rows = prepare_image_job(data, ModelArguments("dihcl_convnet_tiny", image_size=image_size)).datasets["train"]
    assert dict(data.summarize())["Left out"].endswith("unsupported format: a/1.jpg")
    assert data.build_source_record().image_paths == list(levels)
    actual_levels = [np.asarray(rows[index]["pixel_values"]).mean() for index in range(len(rows))]
    assert actual_levels == pytest.approx(list(levels.values()), abs=1)


def test_wrapper_preserves_timm_initialisation():
    model, reference_model = (
        ImageModel("resnet18", False, None, 32).build_model(["a", "b"]).timm_model,
        timm.create_model("resnet18"),
    )
    assert model.layer1[0].conv1.weight.std().item() == pytest.approx(
        reference_model.layer1[0].conv1.weight.std().item(), rel=0.05
    )
    assert not model.layer1[0].bn2.weight.any()


def test_batch_augmentation_gives_every_shift_and_flip():
    torch.manual_seed(0)
    image = torch.arange(1, 49, dtype=torch.uint8).view(4, 4, 3)
    padded = torch.nn.functional.pad(image, (0, 0, 1, 1, 1, 1))
    crops = [padded[top : top + 4, left : left + 4] for top in range(3) for left in range(3)]
    actual = BatchTransform([0] * 3, [1] * 3, 1, True).augment_images(image.expand(400, 4, 4, 3))
    assert {item.numpy().tobytes() for item in actual} == {
        item.numpy().tobytes() for crop in crops for item in (crop, crop.flip(1))
    }


def test_timm_model_is_kept_out_of_data_parallel(tmp_path):
    args = build_arguments(tmp_path)
    args._n_gpu = 2
    build_model = partial(ImageModel("dihcl_convnet_tiny", True, 32, 32).build_model, ["a", "b"])
    assert Job(None, {"train": build_dataset()}, build_model, {}).build_trainer(args, None).args.n_gpu == 1
