"""Building a run from its settings. The cheap steps come first, so that bad input is refused before weights load."""

import gc
import logging

import torch
from transformers import PretrainedConfig

from finetune.config.schema import Settings
from finetune.data.encoding import Encoder
from finetune.data.formats import SUMMARY_FORMAT
from finetune.data.loader import BatchLoader
from finetune.data.preparation import build_loaders, load_splits
from finetune.evaluation.generation import Generator
from finetune.model.adapters import add_lora, check_targets
from finetune.model.loading import fit_to_tokenizer, load_config, load_model, load_tokenizer
from finetune.model.precision import choose_precision
from finetune.model.scorers import Model
from finetune.model.startup_check import choose_scorer
from finetune.parallel.replicate import Replicated
from finetune.parallel.world import join_world
from finetune.run.description import describe_run
from finetune.run.run import Run
from finetune.tracking.console import counted
from finetune.tracking.folder import RunFolder
from finetune.training.loop import Cadence
from finetune.training.optimizer import build_optimizer, build_scheduler
from finetune.training.step import TrainingStep

log = logging.getLogger(__name__)


def assemble(settings: Settings, folder: RunFolder) -> Run:
    gc.collect()  # an earlier run's model must be gone before this one's loads
    world = join_world(settings.device)
    precision = choose_precision(settings, world.device)
    config = load_config(settings)
    if settings.use_peft:
        check_targets(settings, config)

    tokenizer = load_tokenizer(settings)
    encoder = Encoder(tokenizer, SUMMARY_FORMAT)
    splits = load_splits(settings, encoder)
    train_loader, eval_loader = build_loaders(splits, settings, encoder.pad_token_id, world.rank, world.size)
    cadence = _cadence(settings, train_loader)
    _warn_of_risks(settings, config, train_loader, cadence)

    torch.manual_seed(settings.seed)
    transformer = load_model(settings, config, precision.weights)
    embeddings_grew = fit_to_tokenizer(transformer, tokenizer)
    model: Model = add_lora(transformer, settings) if settings.use_peft else transformer
    model.to(world.device)
    layout = Replicated(model, world)
    scorer = choose_scorer(model, layout.module, precision, splits.train, settings, world)

    optimizer = build_optimizer(model, settings)
    step = TrainingStep(
        scorer=scorer,
        layout=layout,
        optimizer=optimizer,
        scheduler=build_scheduler(optimizer, settings, cadence.steps_per_epoch, cadence.total_steps),
        scaler=torch.amp.GradScaler(world.device.type, enabled=precision.compute == torch.float16),
        clip_norm=settings.gradient_clipping_threshold if settings.gradient_clipping else None,
        seed=settings.seed,
        world=world,
    )
    description = describe_run(settings, splits, encoder, precision, scorer, world)
    log.info(
        "Training {trained_parameters:,} of {parameters:,} parameters on {device}: "
        "{weights} weights, {compute} compute, {path} path.".format(**description["execution"])
    )
    return Run(
        settings=settings,
        encoder=encoder,
        train_dataloader=train_loader,
        eval_dataloader=eval_loader,
        step=step,
        cadence=cadence,
        generator=Generator(model, tokenizer, precision, world.device),
        folder=folder,
        description=description,
        embeddings_grew=embeddings_grew,
    )


def _cadence(settings: Settings, loader: BatchLoader) -> Cadence:
    per_epoch = loader.schedule.steps_per_epoch
    planned = per_epoch * settings.num_epochs
    total = min(planned, settings.max_train_step or planned)
    rows = loader.schedule.batching.rows_per_step
    log.info(f"{counted(total, 'step')} of up to {counted(rows, 'row')}, {per_epoch:,} to an epoch.")
    return Cadence(total, per_epoch, settings.eval_steps)


def _warn_of_risks(settings: Settings, config: PretrainedConfig, loader: BatchLoader, cadence: Cadence) -> None:
    longest = min(int(loader.dataset.lengths.max()), settings.context_length)
    positions = getattr(config, "max_position_embeddings", longest)
    if longest > positions:
        log.warning(f"A sample has {longest:,} tokens and the model knows {positions:,}. Lower --context_length.")
    if settings.max_train_step > cadence.total_steps:
        log.warning(
            f"The epochs end before --max_train_step {settings.max_train_step}. Raise --num_epochs to reach it."
        )
    if settings.warmup_steps > cadence.total_steps:
        log.warning("The run ends before --warmup_steps, so the rate never reaches --lr.")
    if settings.batching_strategy == "packing" and cadence.total_steps < 20 and not settings.max_train_step:
        log.warning("Packing leaves this little data few updates. For more, use --batching_strategy padding.")
    if settings.model_dtype == "bf16" and not settings.use_peft:
        log.warning("With bf16 weights, small updates round away. Leave out --model_dtype if memory allows.")
