"""A LoRA SFT run and a DPO run of TRL, with and without DIHCLMixin. A language model names the domain of a query."""

import argparse
import json
import tempfile
from functools import partial
from itertools import product

import datasets
import numpy as np
import peft
import torch
import transformers as hf
import trl
from tokenizers import Tokenizer

from hf_dihcl import DIHCLMixin
from hf_dihcl.pipelines.comparison import measure_run

from .harness import ResultStore
from .workloads import add_sources

SFT_SETTINGS = {"num_train_epochs": 1, "learning_rate": 2e-3}
DPO_VOCABULARY_SIZE = 2048
DPO_SETTINGS = {"num_train_epochs": 4, "learning_rate": 1e-4}


def build_rows(path: str, split: str, row_count: int, has_pairs: bool) -> datasets.Dataset:
    rows, rng = datasets.load_dataset(path, split=split).shuffle(seed=0).take(row_count), np.random.default_rng(0)
    answers = [f" {rows.features['domain'].int2str(x) if isinstance(x, int) else x}" for x in rows["domain"]]
    columns = {"prompt": [f"{text}\nTopic:" for text in rows["text"]], "chosen" if has_pairs else "completion": answers}
    if has_pairs:
        columns["rejected"] = [str(rng.choice(sorted(set(answers) - {answer}))) for answer in answers]
    return datasets.Dataset.from_dict(columns)


def load_small_tokenizer(name: str):
    """Return the byte-pair tokenizer with only its first tokens, because TRL's output layer is slow on a CPU."""
    content = json.loads(hf.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())
    model = content["model"]
    model["vocab"] = {token: index for token, index in model["vocab"].items() if index < DPO_VOCABULARY_SIZE}
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= model["vocab"].keys()]
    content["added_tokens"] = content["added_tokens"][:2]
    backend = Tokenizer.from_str(json.dumps(content))
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", pad_token="<|padding|>")


def measure_trainer(path: str, method: str, contender: str, seed: int) -> dict:
    hf.set_seed(seed)
    is_dpo, trainer_class = method == "DPO", getattr(trl, f"{method}Trainer")
    name = "EleutherAI/pythia-14m" if is_dpo else "distilbert/distilgpt2"
    trainer_class = type("Mixed", (DIHCLMixin, trainer_class), {}) if contender == "swap" else trainer_class

    def load_model():
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        model.resize_token_embeddings(DPO_VOCABULARY_SIZE if is_dpo else None)
        return model

    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    with tempfile.TemporaryDirectory() as directory:
        args = getattr(trl, f"{method}Config")(
            directory,
            seed=seed,
            per_device_train_batch_size=16,
            logging_strategy="epoch",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),
            **(DPO_SETTINGS if is_dpo else SFT_SETTINGS),
        )
        trainer = trainer_class(
            model=load_model(),
            args=args,
            train_dataset=build_rows(path, "train", 480, is_dpo),
            eval_dataset=build_rows(path, "test", 200 if is_dpo else 96, is_dpo),
            processing_class=(load_small_tokenizer if is_dpo else hf.AutoTokenizer.from_pretrained)(name),
            **({"ref_model": load_model()} if is_dpo else {"peft_config": lora}),
        )
        result = measure_run(trainer)
    accuracy_name = "rewards/accuracies" if is_dpo else "mean_token_accuracy"
    return {
        "loss": result.eval_metrics["loss"],
        "accuracy": result.eval_metrics[accuracy_name],
        "logged_accuracies": [log[accuracy_name] for log in trainer.state.log_history if "loss" in log],
        **{key.removeprefix("dihcl/"): value for key, value in result.train_metrics.items() if "dihcl/" in key},
        "cpu_seconds": round(result.cpu_seconds, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_sources(parser, "clinc150")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    for seed, method, contender in product(args.seeds, ("DPO", "SFT"), ("trainer", "swap")):
        key = {"method": method, "contender": contender, "seed": seed}
        print(ResultStore("trl_runs").get_or_measure(partial(measure_trainer, args.clinc150, **key), **key))


if __name__ == "__main__":
    main()
