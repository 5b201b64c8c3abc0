import pytest
import timm
import torch

from hf_dihcl.models.residual import build_wide_resnet


@pytest.mark.parametrize("name", ["dihcl_convnet_tiny", "dihcl_wrn_10_1"])
def test_registered_network_returns_logits_or_pooled_features(name):
    model, images = timm.create_model(name, num_classes=7, in_chans=1), torch.zeros(2, 1, 28, 28)
    assert model(images).shape == (2, 7)
    model.reset_classifier(0)
    assert model(images).shape == (2, model.head_hidden_size)


@pytest.mark.parametrize("depth", [4, 12])
def test_wide_resnet_rejects_invalid_depth(depth):
    with pytest.raises(ValueError, match=f"^depth must .* got {depth}"):
        build_wide_resnet(depth, 1)
