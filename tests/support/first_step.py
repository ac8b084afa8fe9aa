"""A run's first step beside the oracle's."""

import pytest

import finetune
from tests.support.oracle import Oracle, assert_tensors_match
from tests.support.runs import metrics, randomise_adapter, record_gradients


def first_step(settings):
    """Our loss and gradients of the first step, then the oracle's."""
    settings = {**settings, "max_train_step": 1}
    run = finetune.prepare(**settings)
    randomise_adapter(run.model)
    oracle, gradients = Oracle(settings, run), record_gradients(run)
    run.train()
    return metrics(settings["output_dir"])[0]["loss"], gradients[0], oracle.backward(0)["loss"], oracle.gradients()


def assert_first_step_matches(settings):
    loss, gradients, expected_loss, expected_gradients = first_step(settings)
    assert loss == pytest.approx(expected_loss, abs=1e-4)
    assert_tensors_match(gradients, expected_gradients, relative=True)
