"""Parse flags into dataclasses, over defaults that may depend on the hardware and the data."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from transformers import HfArgumentParser, set_seed

from hf_dihcl.utils.fields import declare_field, validate_field


@dataclass
class ModelArguments:
    """The model and its inputs. Each field's help text describes it."""

    model_name_or_path: str = declare_field(
        None, "A Hub model, a directory, or a bare timm name to train from scratch."
    )
    max_seq_length: int = declare_field(128, "Texts are truncated to this many tokens.")
    block_size: int = declare_field(128, "causal-lm: the number of tokens in a row.")
    from_scratch: bool = declare_field(False, "Images: take the model's architecture but not its weights.")
    image_size: int | None = declare_field(None, "Images: the input's height and width, in pixels.")
    max_shift: int = declare_field(2, "Small images: the largest random shift, in pixels.")
    min_crop_area: float = declare_field(0.08, "Large images: a random crop's minimum area fraction.")
    mirror: bool = declare_field(True, "Flip half the training images left to right.")

    def __post_init__(self) -> None:
        for name in ("max_seq_length", "block_size", "image_size"):
            validate_field(self, name, int, lambda value: value > 2, "an integer above 2")
        validate_field(self, "max_shift", int, lambda value: value >= 0, "a non-negative integer")
        validate_field(self, "min_crop_area", int | float, lambda value: 0 < value <= 1, "a number in (0, 1]")


class FlagParser(HfArgumentParser):
    """Parses an optional JSON file of arguments, then flags that override it.

    Args:
        argument_classes: The dataclasses to fill, including `TrainingArguments`.
        argv: The arguments, or None for `sys.argv`.
        prog: The program's name, for messages.

    Attributes:
        flags: The values of all fields, before the defaults of `parse_dataclasses` apply.
    """

    def __init__(self, argument_classes: Sequence[type], argv: Sequence[str] | None, prog: str | None = None) -> None:
        super().__init__(argument_classes, prog=prog)
        self._argv, self._file_arguments = list(sys.argv[1:] if argv is None else argv), {}
        if self._argv and not self._argv[0].startswith("-") and self._argv[0].lower().endswith(".json"):
            path = Path(self._argv.pop(0))
            self._file_arguments = json.loads(path.read_text(encoding="utf-8-sig"))
            known_names = {field.name for argument_class in argument_classes for field in fields(argument_class)}
            if unknown_names := self._file_arguments.keys() - known_names:
                self.error(f"{path} has unknown arguments: {', '.join(sorted(unknown_names))}")
        self.set_defaults(**self._file_arguments)
        self.flags = self.parse_args(self._argv)

    def error(self, message: str) -> None:
        """Exit without the usage text, which lists over a hundred flags."""
        self.exit(2, f"{self.prog}: {message}\n")

    def parse_dataclasses(self, defaults: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return an instance of each class, with `defaults` for what the user did not set, and seed the generators."""
        flags = self.flags
        on_cpu = flags.use_cpu or not torch.accelerator.is_available()
        bf16 = is_bf16_native() and not flags.fp16 and not (flags.use_cpu and torch.cuda.is_available())
        self.set_defaults(**{"use_cpu": on_cpu, "bf16": bf16, **defaults, **self._file_arguments})
        set_seed(flags.seed)
        return tuple(self.parse_args_into_dataclasses(self._argv, look_for_args_file=False))


def is_bf16_native() -> bool:
    """Return whether the hardware supports bfloat16. Emulated bfloat16 is slower than float32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() and not torch.backends.mps.is_available()
