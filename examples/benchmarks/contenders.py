"""The ways to train a workload: arguments for the plain `Trainer`, and the settings of the swap if there is one."""

from dataclasses import dataclass

from hf_dihcl import DIHCLConfig
from hf_dihcl.pipelines.comparison import shorten_trainer, swap_trainer

# batch_rebalance sorts rows among the batches of a step, so a step needs several.
REBALANCED_BATCH_COUNT = 4


@dataclass(frozen=True)
class Contender:
    title: str
    settings: dict | None = None  # of DIHCLConfig
    sampling_strategy: str = "random"
    is_streamed: bool = False
    step_fraction: float = 1.0

    def get_arguments(self, batch_size: int) -> dict:
        """Return the overrides of `TrainingArguments`."""
        count = REBALANCED_BATCH_COUNT if self.sampling_strategy == "batch_rebalance" else 1
        return {
            "train_sampling_strategy": self.sampling_strategy,
            "per_device_train_batch_size": batch_size // count,
            "gradient_accumulation_steps": count,
        }

    def convert_trainer(self, trainer, fraction: float):
        """Return the trainer to run in place of the plain `trainer`, over `fraction` of its steps."""
        trainer = shorten_trainer(trainer, fraction * self.step_fraction)
        if self.is_streamed:
            args, rows = trainer.args, trainer.train_dataset
            args.max_steps = round(args.num_train_epochs * -(-len(rows) // args.per_device_train_batch_size))
            trainer.train_dataset = rows.to_iterable_dataset().shuffle(seed=args.seed)
        return trainer if self.settings is None else swap_trainer(trainer, DIHCLConfig(**self.settings))


CONTENDERS = {
    "trainer": Contender("`Trainer`"),
    "swap": Contender("`DIHCLTrainer`", {}),
    "shortened": Contender("`Trainer`, shortened"),
    "grouped": Contender("`Trainer`, `group_by_length`", sampling_strategy="group_by_length"),
    "rebalanced": Contender("`Trainer`, `batch_rebalance`", sampling_strategy="batch_rebalance"),
    "padding_only": Contender("`DIHCLTrainer`, no skipping", {"min_share": 1.0}),
    "unmerged": Contender("`DIHCLTrainer`, no merged steps", {"merge_steps": False}),
    "streamed": Contender("`DIHCLTrainer`, a stream", {}, is_streamed=True),
    "half_budget": Contender("`DIHCLTrainer`, budget 0.5", {"budget": 0.5}),
    "halved": Contender("`Trainer`, half the steps", step_fraction=0.5),
}
