"""Fine-tune a language model on several sources of text, and let SyllabusTrainer find those that help the target.

python examples/run_source_mix.py --sources manuals.txt forum.txt logs.txt --target_task manuals \
    --max_steps 500 --learning_rate 1e-4 --output_dir out/mix
"""

from dataclasses import dataclass, field
from pathlib import Path

import transformers as hf
from datasets import DatasetDict

from hf_dihcl import SyllabusConfig, SyllabusTrainer
from hf_dihcl.data.arguments import DataArguments, Task
from hf_dihcl.data.loading import load_training_data
from hf_dihcl.pipelines.arguments import FlagParser
from hf_dihcl.pipelines.language_model import encode_blocks, split_into_blocks
from hf_dihcl.pipelines.tokenization import build_dataset
from hf_dihcl.pipelines.training import run_trainer


@dataclass
class MixArguments:
    sources: list[str] = field(metadata={"help": "Text, CSV, JSON Lines or parquet files. Each one's stem is a task."})
    model_name_or_path: str = field(default="distilbert/distilgpt2", metadata={"help": "A Hub model or directory."})
    masked: bool = field(default=False, metadata={"help": "The model is a masked language model, such as BERT."})
    block_size: int = field(default=128, metadata={"help": "The number of tokens in a row."})


def prepare_trainer(argv=None):
    """Return the trainer that `argv` configures, and the keyword arguments of its model card."""
    argument_classes = [MixArguments, hf.TrainingArguments, SyllabusConfig]
    data_args, args, config = FlagParser(argument_classes, argv).parse_dataclasses({"prediction_loss_only": True})
    paths = {Path(path).stem: path for path in data_args.sources}
    if len(paths) < len(data_args.sources):
        raise ValueError(f"--sources must have distinct file stems, which name the tasks, got {data_args.sources}.")
    tokenizer = hf.AutoTokenizer.from_pretrained(data_args.model_name_or_path)
    train, validation = {}, {}
    for name, path in paths.items():
        # The end of each source is held out.
        source = DataArguments(path, task=Task.CAUSAL_LM)
        data = load_training_data(source)
        split_into_blocks(data, tokenizer, data_args.block_size)
        for split, rows in list(data.splits.items()):  # the collator does not pad
            data.leave_out(
                split, ["the block is incomplete" * (len(ids) < data_args.block_size) for ids in rows["input_ids"]]
            )
        data.hold_out(source, needs_validation=True)
        splits = DatasetDict({split: build_dataset(rows, encode_blocks) for split, rows in data.splits.items()})
        if data_args.masked:
            # Masked once, so that every evaluation scores the same tokens.
            masker = hf.DataCollatorForLanguageModeling(tokenizer, seed=1, return_tensors="np")
            splits = splits.map(masker, batched=True, input_columns="input_ids")
        train[name] = splits["train"]
        if config.target_task in (None, name):
            validation[name] = splits["validation"]
    model_class = hf.AutoModelForMaskedLM if data_args.masked else hf.AutoModelForCausalLM
    trainer = SyllabusTrainer(
        model=model_class.from_pretrained(data_args.model_name_or_path),
        args=args,
        train_dataset=train,
        eval_dataset=validation,
        processing_class=tokenizer,
        data_collator=hf.default_data_collator,
        syllabus_config=config,
    )
    return trainer, {"tasks": "fill-mask" if data_args.masked else "text-generation"}


if __name__ == "__main__":
    run_trainer(*prepare_trainer())
