"""Build the components of a `DIHCLRun` from a trainer, and load their stored state."""

from typing import Any

from accelerate.utils import DynamoBackend
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_dihcl.checkpoint.fingerprint import is_stream
from hf_dihcl.checkpoint.row_checksums import RowChecksums, needs_row_checksums
from hf_dihcl.checkpoint.table import SourceRows
from hf_dihcl.losses.features import FeatureHook
from hf_dihcl.losses.identification import LossContext
from hf_dihcl.losses.inplace_cross_entropy import find_output_layer
from hf_dihcl.sampling.subset_curriculum import SubsetCurriculum
from hf_dihcl.trainers.adapter import RunLength, has_batch_overrides
from hf_dihcl.trainers.curriculum_drivers import CurriculumDriver, ImportanceDriver, RunSetup, SubsetDriver
from hf_dihcl.trainers.data_parallel import DataParallelGroup
from hf_dihcl.trainers.dihcl_config import DIHCLConfig
from hf_dihcl.trainers.dihcl_run import DIHCLRun
from hf_dihcl.trainers.embedding_gradients import EmbeddingGradient, find_token_embedding
from hf_dihcl.trainers.initial_scores import InitialScores
from hf_dihcl.trainers.last_layer_trimmer import LastLayerTrimmer
from hf_dihcl.trainers.layer_packer import LayerPacker
from hf_dihcl.trainers.layer_stack import find_layer_stack
from hf_dihcl.trainers.logit_trimmer import LogitTrimmer
from hf_dihcl.trainers.loss_runner import LossRunner
from hf_dihcl.trainers.model_profile import ModelProfile, is_model_sharded, unwrap_model
from hf_dihcl.trainers.padding_check import get_tolerance
from hf_dihcl.trainers.padding_trimmer import PaddingTrimmer
from hf_dihcl.trainers.recorder import Recorder
from hf_dihcl.trainers.seeded_batches import draws_random_numbers
from hf_dihcl.trainers.source_dataset import SourceDataset
from hf_dihcl.trainers.step_loader import StepLoader
from hf_dihcl.trainers.stream_driver import StreamDriver, StreamLoader
from hf_dihcl.trainers.subset_sampler import SubsetSampler
from hf_dihcl.trainers.token_scorer import TokenScorer
from hf_dihcl.trainers.trl_metrics import TrlMetrics, is_trl_trainer
from hf_dihcl.utils.state import StateDict


def build_run(
    trainer: Any,
    dataloader: Any,
    plain_length: RunLength,
    batch_size: int,
    seed: int,
    sampler: SubsetSampler | None,
    stored: StateDict | None,
    source: SourceDataset,
    initial_scores: InitialScores | None,
) -> DIHCLRun:
    """Return a run of `trainer` over its plain `dataloader`, which continues from `stored` if that is given."""
    args, config, group = trainer.args, trainer.dihcl_config, DataParallelGroup.from_trainer(trainer)
    is_streamed = is_stream(dataloader.dataset)
    loader = (StreamLoader if is_streamed else StepLoader)(dataloader, group, args.device)
    row_checksums = None
    if needs_row_checksums(dataloader.dataset):
        visit_count = plain_length.max_steps * plain_length.rows_per_step
        row_checksums = RowChecksums(dataloader.dataset, visit_count=visit_count)
        if stored and stored.get("row_checksums"):
            row_checksums.load_state_dict(stored["row_checksums"])
        loader.collator.hasher = None if row_checksums.is_in_memory else row_checksums.hasher

    batch_size //= group.size if trainer.accelerator.split_batches else 1
    if not is_streamed and config.budget != 1:  # with a budget of 1, the random draws stay those of `Trainer`
        loader.seed = seed if draws_random_numbers(dataloader.dataset, dataloader.collate_fn, batch_size) else None
    setup = RunSetup(config, args, loader, plain_length, batch_size, seed, stored, source, initial_scores)
    driver: CurriculumDriver
    if is_streamed:
        driver = StreamDriver(setup)
    else:
        if stored:
            source.verify_rows(SourceRows.from_state_dict(stored["source"]))
        source.get_identities()  # an invalid id is refused before training
        driver = SubsetDriver(setup, sampler) if config.uses_epoch_subsets else ImportanceDriver(setup)
    token_scorer = TokenScorer(loader.read_rows, group)
    loss_runner = _build_loss_runner(trainer, group)
    # KTO's reference point is a mean over the batch without a gradient, which no trace can find.
    loss_runner.rows_interact = loader.collator.behavior.mixes_rows or getattr(trainer, "calculate_KL", False)
    loss_runner.trl_metrics = TrlMetrics(trainer, group) if is_trl_trainer(trainer) else None
    if isinstance(driver.curriculum, SubsetCurriculum) and driver.curriculum.diversity:
        loss_runner.feature_hook = FeatureHook(trainer.model, config.feature_module)
    if stored:
        loss_runner.trimmer.load_state_dict(stored.get("padding", {}))
        if stored.get("token_scorer"):
            token_scorer.load_state_dict(stored["token_scorer"])
        loss_runner.is_resumed = "importance" in stored
    step_loss = stored["step_loss"] if stored else 0.0
    return DIHCLRun(driver, loss_runner, Recorder(group), token_scorer, row_checksums, step_loss=step_loss)


def _build_loss_runner(trainer: Any, group: DataParallelGroup) -> LossRunner:
    args, config = trainer.args, trainer.dihcl_config
    is_compiled = trainer.accelerator.state.dynamo_plugin.backend != DynamoBackend.NO
    profile = ModelProfile.from_model(trainer.model, args.device.type, is_compiled, is_model_sharded(trainer))

    model = unwrap_model(trainer.model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    model_config = getattr(model, "config", None)
    class_names = {cls.__name__ for cls in type(model).__mro__}
    is_causal = not class_names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    context = LossContext(
        model_config=model_config,
        is_causal=is_causal and not getattr(model_config, "is_encoder_decoder", False),
        is_opaque=profile.is_compiled or profile.is_sharded,
        is_mixed_precision=trainer.accelerator.mixed_precision != "no" or trainer.is_deepspeed_enabled,
        process_count=group.size * max(args.n_gpu, 1),
        label_name=trainer.label_names[0] if len(trainer.label_names) == 1 else "labels",
        row_loss_func=trainer.row_loss_func,
    )
    reshaping_obstacle = _find_reshaping_obstacle(config, args, profile)
    padding_obstacle = reshaping_obstacle or _find_padding_obstacle(config, profile)
    trims_padding = not padding_obstacle
    packer = LayerPacker.from_model(model, stack) if trims_padding and (stack := find_layer_stack(model)) else None
    trimmer = PaddingTrimmer(group, packer)
    runner = LossRunner(trainer, context, profile, trimmer, not reshaping_obstacle, padding_obstacle)
    if trims_padding and not has_batch_overrides(trainer):
        runner.last_layer_trimmer = LastLayerTrimmer.from_model(model, packer) if packer else None
        runner.output_layer = None if trainer.compute_loss_func or trainer.row_loss_func else find_output_layer(model)
        if args.device.type == "cpu" and args.world_size == 1 and (embedding := find_token_embedding(model)):
            runner.embedding_gradient = EmbeddingGradient(embedding)
    if trims_padding and context.is_causal:
        tolerance = get_tolerance(model, context.is_mixed_precision, args.device)
        runner.logit_trimmer = LogitTrimmer.from_trainer(trainer, model, tolerance)
    return runner


def _find_reshaping_obstacle(config: DIHCLConfig, args: Any, profile: ModelProfile) -> str:
    """Return why every batch must keep the shape that it has under `Trainer`, as a clause, or an empty string."""
    obstacles = {
        "budget=1 asks for Trainer's own batches": config.budget == 1,
        "epoch subsets run each batch as Trainer does": config.uses_epoch_subsets,
        "each new shape would compile the model again": profile.is_compiled or args.device.type == "xla",
        "the model is sharded": profile.is_sharded,
        "the model runs under DataParallel. Launch one process for each GPU": args.n_gpu > 1,
    }
    return next(filter(obstacles.get, obstacles), "")


def _find_padding_obstacle(config: DIHCLConfig, profile: ModelProfile) -> str:
    """Return any further reason to keep padding, as a clause, or an empty string."""
    obstacles = {
        "trim_padding=False asks for it": not config.trim_padding,
        "BatchNorm's statistics include it": profile.has_batch_norm,
        "checking its removal would change this type of model": profile.is_changed_by_checks,
    }
    return next(filter(obstacles.get, obstacles), "")
