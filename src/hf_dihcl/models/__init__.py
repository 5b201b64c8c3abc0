"""Networks for small images. Importing this package registers them with timm, so they save, push and reload."""

from hf_dihcl.models import convnet, residual

__all__ = ["convnet", "residual"]
