"""On a GPU the host starts steps without waiting for their figures. Here a CPU is made to do the same."""

from dataclasses import replace

import pytest
import torch

import finetune
from finetune.errors import TrainingError
from finetune.training.update import Update
from tests.support.oracle import assert_tensors_match, trained
from tests.support.runs import METHODS, metrics, record_of, signal_at, weights_file


def running_ahead(settings):
    run = finetune.prepare(**settings)
    run._loop = replace(run._loop, read_steps=5)
    return run


@pytest.fixture
def settings(settings):
    return settings | {"batch_size_training": 1, "num_epochs": 1, "gradient_clipping": True, "eval_steps": 7}


def test_the_records_and_the_weights_are_the_same_through_a_stop(settings):
    finetune.main(**settings | {"output_dir": "waiting"})
    run = running_ahead(settings)
    signal_at(run, 3)
    with pytest.raises(KeyboardInterrupt, match="after step 3"):
        run.train()
    running_ahead(settings | {"resume_from_checkpoint": "auto"}).train()
    assert record_of("out") == record_of("waiting") and weights_file("out") == weights_file("waiting")


def test_no_step_from_the_one_that_diverged_changes_a_weight(settings):
    two_steps = finetune.prepare(**settings | {"max_train_step": 2, "output_dir": "two"})
    two_steps.train()
    run, factors = running_ahead(settings), iter([1, 1, torch.nan, 1, 1])
    run.model.model.norm.weight.register_hook(lambda gradient: gradient * next(factors))
    with pytest.raises(TrainingError, match="At step 3 the gradient's norm is nan"):
        run.train()
    assert next(factors, None) is None, "steps 4 and 5 had started"
    assert_tensors_match(trained(run.model), trained(two_steps.model), tolerance=0)
    assert [line["step"] for line in metrics("out")] == [1, 2] and run.scheduler.last_epoch == 2


@pytest.mark.parametrize("method", METHODS)
def test_starting_a_step_reads_nothing_from_the_device(settings, method, monkeypatch):
    """Tensors on the meta device have no values, so whatever would wait for a GPU raises."""
    run = finetune.prepare(**settings | METHODS[method] | {"batch_size_training": 4, "micro_batch_tokens": 600})
    step = run._loop.step
    world = replace(step.world, device=torch.device("meta"))
    optimizer = torch.optim.AdamW(trained(run.model.to("meta")).values())
    optimizer.step = lambda: None  # the fused kernel is torch's own, and refuses that device
    monkeypatch.setattr(
        torch, "autocast", lambda *_, **__: torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()
    )
    update = Update(optimizer, step.update.loss_scale, 1.0, step.layout, world)
    read = replace(step, world=world, update=update)(run.train_dataloader, 0)
    with pytest.raises(NotImplementedError, match="meta"):
        read()


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_starting_a_step_does_not_wait_for_the_gpu(settings, method):
    run = finetune.prepare(**settings | METHODS[method] | {"device": "cuda", "mixed_precision": "bf16"})
    run._loop.step(run.train_dataloader, 0)()
    torch.cuda.set_sync_debug_mode("error")
    try:
        read = run._loop.step(run.train_dataloader, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert read().grad_norm > 0
