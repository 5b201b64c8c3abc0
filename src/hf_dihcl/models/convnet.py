"""A plain convolutional network that a single CPU core trains at thousands of images a second."""

from torch import nn

from hf_dihcl.models.classifier import Classifier, register_network


def _build_conv_layers(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, pool: bool = False
) -> list[nn.Module]:
    # Pooling ahead of the normalisation leaves it a quarter of the values to read.
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=1, bias=False)
    return [convolution, *([nn.MaxPool2d(2)] if pool else []), nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def build_convnet(widths: tuple[int, int, int, int], num_classes: int = 1000, in_chans: int = 3) -> Classifier:
    """Build a network of four convolutions, for images of about 28 to 32 pixels.

    Args:
        widths: The output channels of each convolution.
        num_classes: The number of logits.
        in_chans: The number of image channels.

    Returns:
        The randomly initialised network.
    """
    body = [
        *_build_conv_layers(in_chans, widths[0], kernel_size=4, stride=2),
        *_build_conv_layers(widths[0], widths[1], pool=True),
        *_build_conv_layers(widths[1], widths[2]),
        *_build_conv_layers(widths[2], widths[3], pool=True),
    ]
    return Classifier(nn.Sequential(*body), widths[3], num_classes, grid=3)


register_network("dihcl_convnet_tiny", build_convnet, widths=(8, 16, 24, 32))
register_network("dihcl_convnet", build_convnet, widths=(16, 32, 48, 64))
