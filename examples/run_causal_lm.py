"""Fine-tune a causal language model with DIHCLTrainer. The text is cut into blocks, and a block is a row.

python examples/run_causal_lm.py --train_file book.txt --num_train_epochs 4 --output_dir out/book
"""

from common.script import Script
from hf_dihcl.data.arguments import Task

SCRIPT = Script([Task.CAUSAL_LM], {"model_name_or_path": "distilbert/distilgpt2", "prediction_loss_only": True})
prepare_trainer = SCRIPT.prepare_trainer

if __name__ == "__main__":
    SCRIPT.run()
