"""Building a run from its settings. The cheap steps come first, so that bad input is refused before weights load."""

import gc
import logging

import torch

from finetune.checkpoints.finding import find_checkpoint
from finetune.checkpoints.state import TrainingState
from finetune.checkpoints.writer import CheckpointWriter
from finetune.config.schema import Settings
from finetune.data.encoding import Encoder
from finetune.data.formats import SUMMARY_FORMAT
from finetune.data.preparation import build_loaders, load_splits
from finetune.evaluation.evaluator import Evaluator
from finetune.evaluation.generation import Generator
from finetune.model.adapters import check_targets
from finetune.model.building import build_model
from finetune.model.loading import load_config, load_tokenizer, model_fingerprint
from finetune.model.precision import choose_precision
from finetune.model.startup_check import choose_scorer
from finetune.parallel.mesh import mesh_shape
from finetune.parallel.world import join_world
from finetune.run.description import describe_execution, describe_inputs
from finetune.run.planning import plan_cadence, warn_of_risks
from finetune.run.resuming import check_same_run, global_batch, resumed_history
from finetune.run.run import Run
from finetune.tracking.folder import RunFolder
from finetune.training.loop import Loop
from finetune.training.step import build_step

log = logging.getLogger(__name__)


def assemble(settings: Settings, folder: RunFolder) -> Run:
    gc.collect()  # an earlier run's model must be gone before this one's loads
    world = join_world(settings.device, needs_group=settings.enable_fsdp)
    if settings.enable_fsdp:
        mesh_shape(settings.fsdp_config, world.size)
    folder.path = world.on_main(lambda: folder.path)
    checkpoint = find_checkpoint(settings.resume_from_checkpoint, folder.path, world)
    precision = world.on_main(lambda: choose_precision(settings, world.device))
    config = load_config(settings)
    if settings.use_peft:
        check_targets(settings, config)

    tokenizer = load_tokenizer(settings)
    encoder = Encoder(tokenizer, SUMMARY_FORMAT)
    splits = world.once_per_node(lambda: load_splits(settings, encoder))
    rows_per_step = global_batch(settings, world.size, checkpoint)
    train_loader, eval_loader = build_loaders(
        splits, settings, rows_per_step, encoder.pad_token_id, world.rank, world.size
    )
    cadence = plan_cadence(settings, train_loader)
    warn_of_risks(settings, config, train_loader, cadence)
    weights_fingerprint = world.once_per_node(lambda: model_fingerprint(settings))
    inputs = describe_inputs(settings, splits, encoder, weights_fingerprint, cadence, rows_per_step, eval_loader)
    check_same_run(settings, inputs, checkpoint, folder, world)

    torch.manual_seed(settings.seed)
    built = build_model(settings, config, tokenizer, precision, world)
    scorer = choose_scorer(built.model, built.layout.module, precision, splits.train, settings, world)
    step = build_step(scorer, built.layout, precision, settings, cadence.steps_per_epoch, cadence.total_steps, world)
    state = TrainingState.of(built.model, step.optimizer, step.loss_scale)
    history = resumed_history(checkpoint, state, step, inputs)

    description = inputs | describe_execution(built.layout, precision, scorer, world)
    log.info(
        "Training {trained_parameters:,} of {parameters:,} parameters on {device}, {layout}: "
        "{weights} weights, {compute} compute, {path} path.".format(**description["execution"])
    )
    generator = Generator(built.model, tokenizer, precision, world.device)
    evaluator = Evaluator(scorer, generator, eval_loader, settings, world) if eval_loader else None
    writer = CheckpointWriter(folder.path, state, description, settings.keep_checkpoints, world)
    return Run(
        settings=settings,
        built=built,
        encoder=encoder,
        loop=Loop(step, train_loader, evaluator.loss if evaluator else None, writer, cadence),
        history=history,
        generator=generator,
        evaluator=evaluator,
        folder=folder,
        description=description,
    )
