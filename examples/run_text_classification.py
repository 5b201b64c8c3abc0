"""Fine-tune a text classifier with DIHCLTrainer.

python examples/run_text_classification.py --train_file train.csv --validation_file validation.csv \
    --num_train_epochs 6 --learning_rate 2e-4 --per_device_train_batch_size 32 --output_dir out/intents
"""

from common.script import Script
from hf_dihcl.data.arguments import LABELLED_TEXT_TASKS

SCRIPT = Script(LABELLED_TEXT_TASKS, {"model_name_or_path": "sentence-transformers/all-MiniLM-L6-v2"})
prepare_trainer = SCRIPT.prepare_trainer

if __name__ == "__main__":
    SCRIPT.run()
