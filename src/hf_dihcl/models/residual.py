"""The DIH paper's networks for small images: WideResNet and PreActResNet."""

from collections.abc import Sequence

from torch import Tensor, nn

from hf_dihcl.models.classifier import Classifier, register_network


class PreActBlock(nn.Module):
    """Two 3x3 convolutions, each after BatchNorm and ReLU, added to the block's input."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
        )
        same_shape = in_channels == out_channels and stride == 1
        self.project = None if same_shape else nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.residual(activated) + (x if self.project is None else self.project(activated))


def build_preact_resnet(
    stem: int, widths: Sequence[int], blocks: Sequence[int], num_classes: int = 1000, in_chans: int = 3
) -> Classifier:
    """Build a PreActResNet. Every stage after the first halves the resolution.

    Args:
        stem: The output channels of the first convolution.
        widths: The channels of each stage.
        blocks: The number of blocks in each stage.
        num_classes: The number of logits.
        in_chans: The number of image channels.

    Returns:
        The randomly initialised network.
    """
    body = nn.Sequential(nn.Conv2d(in_chans, stem, 3, padding=1, bias=False))
    channels = stem
    for stage, (width, block_count) in enumerate(zip(widths, blocks, strict=True)):
        for block in range(block_count):
            body.append(PreActBlock(channels, width, stride=2 if stage and not block else 1))
            channels = width
    body.extend([nn.BatchNorm2d(channels), nn.ReLU(inplace=True)])
    for module in body.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return Classifier(body, channels, num_classes)


def build_wide_resnet(depth: int, widen: int, num_classes: int = 1000, in_chans: int = 3) -> Classifier:
    """Build WideResNet-`depth`-`widen`.

    Args:
        depth: The number of layers: 10, 16, 22, 28 and so on.
        widen: The multiplier of each stage's channels.
        num_classes: The number of logits.
        in_chans: The number of image channels.

    Returns:
        The randomly initialised network.

    Raises:
        ValueError: `depth` is not 6n + 4 for a positive integer n.
    """
    if depth < 10 or depth % 6 != 4:
        raise ValueError(f"depth must be 6n + 4 for a positive integer n (10, 16, 22, ...), got {depth}.")
    return build_preact_resnet(16, [16 * widen, 32 * widen, 64 * widen], [depth // 6] * 3, num_classes, in_chans)


for _depth, _widen in [(10, 1), (10, 2), (16, 2), (16, 4), (16, 8), (28, 2), (28, 10)]:
    register_network(f"dihcl_wrn_{_depth}_{_widen}", build_wide_resnet, depth=_depth, widen=_widen)
register_network("dihcl_preact_resnet34", build_preact_resnet, stem=64, widths=(64, 128, 256, 512), blocks=(3, 4, 6, 3))
