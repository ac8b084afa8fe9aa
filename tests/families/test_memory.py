"""The planner's formulas beside what autograd keeps of each family's layers."""

import pytest

import finetune
from finetune.memory import estimate
from finetune.model.architectures import layers_of, transformer_of
from finetune.objectives.base import divide_step
from tests.families.support import exhaustive_but
from tests.support.kept import kept_bytes
from tests.support.runs import METHODS


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", exhaustive_but(["gemma3", "qwen3_moe"]))
def test_an_average_layer_keeps_what_was_foretold(settings, brief_files, tiny_model, family, method, monkeypatch):
    settings |= brief_files | METHODS[method] | {"model_name": tiny_model(family), "batch_size_training": 11}
    foretold, formula = [], estimate.Estimator.kept_by_layer
    monkeypatch.setattr(estimate.Estimator, "kept_by_layer", lambda *given: foretold.append(formula(*given)) or 0)
    run = finetune.prepare(**settings | {"micro_batch_tokens": 4000, "run_validation": False})
    step, layers, kept = run._loop.step, layers_of(transformer_of(run.model)), []

    def measured(forward):
        def measuring(hidden, *others, **keywords):
            given = hidden.detach().requires_grad_()
            kept.append(kept_bytes(lambda: forward(given, *others, **keywords), run.model.parameters()))
            return forward(hidden, *others, **keywords)

        return measuring

    for layer in layers:
        layer.forward = measured(layer.forward)
    run.model.train()
    with step.forward.active():
        divided = divide_step(run.train_dataloader.share([0]), step.objective, step.forward, 1, step.world)
        step.forward.log_probs(*divided.micro_batches)
    assert foretold[0] == pytest.approx(sum(kept) / len(layers), rel=0.15)
