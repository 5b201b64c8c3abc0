"""The LSTM of Graves et al.'s three experiments, and the argument parsing that their scripts share."""

from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedConfig, TrainingArguments

from hf_dihcl import SyllabusConfig
from hf_dihcl.pipelines.arguments import FlagParser

IGNORE_INDEX = -100


@dataclass
class LSTMArguments:
    paper: bool = field(default=False, metadata={"help": "The paper's sizes and constants, which need a GPU and days."})
    hidden_size: int = field(default=128, metadata={"help": "The LSTM's units."})
    layers: int = field(default=1, metadata={"help": "The LSTM's layers."})


class LSTM(nn.Module):
    """Reads tokens and predicts classes, or reads vectors and predicts bits. A row's loss is summed over its length."""

    def __init__(self, input_size: int, output_size: int, lstm_args: LSTMArguments):
        super().__init__()
        self.config = PreTrainedConfig()
        self.lstm = nn.LSTM(input_size, lstm_args.hidden_size, lstm_args.layers, batch_first=True)
        self.head = nn.Linear(lstm_args.hidden_size, output_size)

    def forward(self, labels, input_ids=None, inputs_embeds=None):
        if input_ids is not None:
            inputs_embeds = nn.functional.one_hot(input_ids, self.lstm.input_size).float()
        hidden_states = self.lstm(inputs_embeds)[0]
        # With one label for a row, the prediction comes from the last time step.
        logits = self.head(hidden_states[:, -1] if labels.ndim == 1 else hidden_states)
        if input_ids is not None:
            loss = nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")
        else:
            loss = nn.functional.binary_cross_entropy_with_logits(
                logits, labels, labels != IGNORE_INDEX, reduction="sum"
            )
        return {"loss": loss / len(labels), "logits": logits}


def parse_lstm_arguments(argument_class: type, argv, paper_overrides: dict, **defaults):
    """Parse the command line of an LSTM experiment.

    Args:
        argument_class: The script's subclass of `LSTMArguments`.
        argv: The arguments, or None for `sys.argv`.
        paper_overrides: The experiment's defaults under `--paper`.
        **defaults: Its defaults otherwise.

    Returns:
        An `argument_class` instance, the `TrainingArguments` and the `SyllabusConfig`.
    """
    common_defaults = {
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 256,
        "lr_scheduler_type": "constant",
    }
    paper_defaults = {
        "hidden_size": 512,
        "max_steps": 1_000_000,
        "learning_rate": 1e-4,
        "score_every": 1,
        "step_size": 0.001,
    }
    parser = FlagParser([argument_class, TrainingArguments, SyllabusConfig], argv)
    overrides = paper_defaults | paper_overrides if parser.flags.paper else {}
    return parser.parse_dataclasses({"bf16": False, **common_defaults, **defaults, **overrides})
