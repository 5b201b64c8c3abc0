"""Train a timm or transformers image classifier with DIHCLTrainer.

python examples/run_image_classification.py --dataset_name uoft-cs/cifar10 --model_name_or_path dihcl_convnet \
    --num_train_epochs 16 --budget 0.5 --learning_rate 3e-3 --per_device_train_batch_size 128 --output_dir out/cifar10
"""

from common.script import Script
from hf_dihcl.data.arguments import Task

SCRIPT = Script([Task.IMAGE_CLASSIFICATION], {"model_name_or_path": "timm/resnet18.a1_in1k"})
prepare_trainer = SCRIPT.prepare_trainer

if __name__ == "__main__":
    SCRIPT.run()
