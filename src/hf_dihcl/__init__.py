"""A drop-in Hugging Face `Trainer` that spends its compute on the rows that still teach."""

# The imports are lazy, so that the scores and policies can be used without loading transformers.
lazy from hf_dihcl.checkpoint.table import load_hardness_table
lazy from hf_dihcl.data.cleaning import clean_dataset
lazy from hf_dihcl.sampling.diversity import select_diverse
lazy from hf_dihcl.sampling.selection import Candidates, Subset
lazy from hf_dihcl.trainers.dihcl_config import DIHCLConfig
lazy from hf_dihcl.trainers.dihcl_trainer import DIHCLMixin, DIHCLTrainer
lazy from hf_dihcl.trainers.syllabus_config import SyllabusConfig
lazy from hf_dihcl.trainers.syllabus_trainer import SyllabusMixin, SyllabusTrainer

__version__ = "0.5.0"

__all__ = [
    "Candidates",
    "DIHCLConfig",
    "DIHCLMixin",
    "DIHCLTrainer",
    "Subset",
    "SyllabusConfig",
    "SyllabusMixin",
    "SyllabusTrainer",
    "clean_dataset",
    "load_hardness_table",
    "select_diverse",
]
