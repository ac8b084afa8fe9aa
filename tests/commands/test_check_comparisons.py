"""Each kind of check passes on sound code and fails on a planted fault, in 16 bits as in 32."""

import math
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from finetune.commands import trainable
from finetune.commands.check.cases import chosen_cases
from finetune.commands.check.comparisons import compare, describe_machine
from finetune.config.verb_settings import CheckSettings
from finetune.forward import (
    attention,
    experts,
    flat,
    fused_layers,
    head,
    kernels,
    projections,
    recomputation,
    self_check,
    tiled_layers,
)
from finetune.forward.host_embeddings import HostHead
from finetune.forward.offloading import HostStore
from finetune.runs.saving import TrainingState
from finetune.training import compact_adamw
from finetune.weights import quantised
from tests.support.flash import flash_backward, flash_on_cpu


@pytest.fixture
def outcome_of(tmp_path_factory):
    def outcome(name, precision="bf16"):
        [case] = chosen_cases(1, only=[name])
        machine = describe_machine(CheckSettings(device="cpu", mixed_precision=precision), 1)
        return compare(case, machine, tmp_path_factory.mktemp("check"))

    return outcome


@pytest.fixture
def unguarded(monkeypatch):
    """Without train's own comparison, which would find most faults first."""

    def fast(model, module, precision, samples, settings, execution, world, vision, context):
        return flat.FlatForward(model, module, precision, execution)

    monkeypatch.setattr(trainable, "choose_forward", fast)


def wrapped(owner, name, wrapper):
    """A fault: `wrapper` is called in the function's place, with that function first."""

    def plant(monkeypatch):
        right = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments, **options: wrapper(right, *arguments, **options))

    return plant


def steeper(tensor, factor):
    """The same values, with a gradient that is too large."""
    if tensor.requires_grad:
        tensor.register_hook(lambda gradient: gradient * factor)
    return tensor


def beyond(length):
    def wrong(right, query, key, value, tiles, scale):
        is_long = any(sum(map(len, tile.keys)) > length for tile in tiles)
        return steeper(right(query, key, value, tiles, scale), 1.03 if is_long else 1)

    return wrapped(attention, "cpu_attention", wrong)


def next_key_head(right, query, key, *others):
    return right(query, key.roll(1, 0), *others)


def as_for_heads_of_64(right, query, key, value, tiles, _):
    return right(query, key, value, tiles, 64**-0.5)


def one_key_too_many(right, lengths, keys, window, size):
    return right(lengths, keys, window and window + 1, size)


def without_the_middle(right, lengths, keys, *others):
    return right(lengths, [(spans[0], spans[-1]) if len(spans) > 2 else spans for spans in keys], *others)


def without_prefixes(right, lengths, keys, *others):
    return right(lengths, [spans[-1:] for spans in keys], *others)


def rolled_in_backward(right, form, rows):
    in_backward = torch._C._current_graph_task_id() >= 0
    return right(form._replace(mask=form.mask._replace(kept=form.mask.kept.roll(1, 1))) if in_backward else form, rows)


def forgetting_the_random_state(_, function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def restoring_one_bit_wrong(right, state, *arguments, **options):
    result = right(state, *arguments, **options)
    moment = next(iter(state.optimizer.state.values()))["exp_avg"].view(-1)
    moment.view(torch.int32)[moment.abs().argmax()] ^= 1
    return result


LARGER_WEIGHTS = wrapped(quantised.Packing, "borrow", lambda right, *arguments: right(*arguments).mul_(1.02))
FAULTS = {
    "attention/short_rows": wrapped(attention, "cpu_attention", next_key_head),
    "attention/rows_over_128": beyond(128),
    "attention/rows_over_1024": beyond(1024),
    "attention/heads_of_128": wrapped(attention, "cpu_attention", as_for_heads_of_64),
    "attention/window": wrapped(attention, "tiles_of", one_key_too_many),
    "prefixes/short": wrapped(attention, "tiles_of", without_prefixes),
    "prefixes/long": wrapped(attention, "tiles_of", without_prefixes),
    "prefixes/branching": wrapped(attention, "tiles_of", without_the_middle),
    "layers/qwen3": wrapped(fused_layers, "norm_region", lambda right, epsilon, dtype: right(1e-3, dtype)),
    "attention/soft_cap": wrapped(head, "slopes_leaving_capped", lambda right, *a: torch.ones_like(right(*a))),
    "attention/sinks": wrapped(attention, "explicit_attention", lambda right, *a: right(*a[:-1], a[-1] + 0.5)),
    "layers/convolution": wrapped(flat, "mixers_of", lambda *_: []),
    "layers/linear_attention": wrapped(flat, "mixers_of", lambda *_: []),
    "layers/phi": wrapped(flat, "rotary_switch", lambda *_: None),
    "experts/all_weights": wrapped(experts._Routing, "outer", lambda right, *a: right(*a).roll(1, 0)),
    "experts/lora": wrapped(experts._Routing, "outer", lambda right, *a: right(*a) * 1.03),
    "layers/head_in_chunks": wrapped(head, "_plus_product", lambda right, _, *factors: right(None, *factors)),
    "adapters/lora": wrapped(projections, "_plus_input_gradient", lambda right, *a: right(*a[:4], a[4] * 0.8)),
    "adapters/dora": wrapped(projections, "_row_norms", lambda right, *arguments: right(*arguments) * 1.02),
    "quantised/nf4": LARGER_WEIGHTS,
    "quantised/double": LARGER_WEIGHTS,
    "quantised/int8": LARGER_WEIGHTS,
    "recomputation/lora_dropout": wrapped(projections._Form, "dropped", rolled_in_backward),
    "recomputation/attention_dropout": wrapped(recomputation, "recomputed", forgetting_the_random_state),
    "offloading/activations": wrapped(HostStore, "_park", lambda right, store, held: right(store, held.roll(1, -1))),
    "tiles/all_weights": wrapped(tiled_layers._Earlier, "gradient_of_tile", lambda _, __, span, of_all: of_all[span]),
    "offloading/embeddings": wrapped(HostHead, "log_probs", lambda right, *arguments: steeper(right(*arguments), 1.03)),
    "optimizers/adamw_8bit": wrapped(compact_adamw, "adamw", lambda right, *a, **k: right(*a, **k | {"beta1": 0.8})),
    "checkpoint": wrapped(TrainingState, "restore", restoring_one_bit_wrong),
}
QUICK = ("attention/rows_over_128", "attention/window", "quantised/nf4", "recomputation/attention_dropout")


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=[pytest.mark.long] * (name not in QUICK or precision == "no"))
        for name in FAULTS
        for precision in ("bf16", "no")
    ],
)
def test_a_planted_fault_exceeds_the_tolerance(outcome_of, unguarded, monkeypatch, name, precision):
    if name in QUICK:  # the whole command shows that the others pass
        assert not outcome_of(name, precision).problem
    FAULTS[name](monkeypatch)
    outcome = outcome_of(name, precision)
    assert outcome.problem and outcome.gap > outcome.tolerance


@pytest.mark.long
@pytest.mark.parametrize("name", ["attention/heads_of_128", "prefixes/branching", "prefixes/window"])
def test_the_calls_to_flash_attention_are_checked(outcome_of, unguarded, monkeypatch, name):
    def wrong_for_values(*arguments, **options):
        of_query, of_key, of_value = flash_backward(*arguments, **options)
        return of_query, of_key, of_value * 1.03

    monkeypatch.setattr(flat, "has_flash", lambda *_: True)
    with flash_on_cpu():
        assert not outcome_of(name).problem
    with flash_on_cpu(backward=wrong_for_values):
        assert "The gap is widest" in outcome_of(name).problem


def test_a_wrong_loss_fails_beside_right_gradients(outcome_of, unguarded, monkeypatch):
    wrapped(flat, "summed_log_probs", lambda right, *a: (loss := right(*a)) + loss.detach() * 0.005)(monkeypatch)
    outcome = outcome_of("attention/short_rows")
    assert outcome.gap < outcome.tolerance and "loss" in outcome.problem


def test_a_nan_is_infinitely_far(outcome_of, monkeypatch):
    wrapped(torch.optim.AdamW, "__init__", lambda right, *a, **k: right(*a, **k | {"eps": 0.0}))(monkeypatch)
    outcome = outcome_of("optimizers/adamw")  # rows that no token reads get 0 / 0
    assert outcome.gap == math.inf and outcome.problem


def no_compiler(*_):
    raise RuntimeError("No working C++ compiler found")


DETOURS = {
    "without fused layers": ("layers/qwen2", wrapped(fused_layers, "rotate", lambda _, query, key, *a: (query, key))),
    "Compiling failed": ("compile/lora", wrapped(kernels, "_compiled", lambda *_: no_compiler)),
    "not fused": ("adapters/lora", wrapped(fused_layers, "is_fusable", lambda *_: False)),
    "No prefix": ("prefixes/short", wrapped(self_check, "_leaving_out", lambda f, _, e: f(["shared prefixes"], e))),
    "recomputed": ("recomputation/attention_dropout", wrapped(recomputation, "recomputed", lambda _, f, *a: f(*a))),
    "no effect": ("recomputation/lora_dropout", wrapped(flat, "draw_masks", lambda *_: {})),
}


@pytest.mark.parametrize(
    "said", [pytest.param(said, marks=[pytest.mark.long] * (at > 1)) for at, said in enumerate(DETOURS)]
)
def test_a_right_result_by_another_way_is_no_pass(outcome_of, monkeypatch, said):
    name, plant = DETOURS[said]
    plant(monkeypatch)
    outcome = outcome_of(name, "no")
    assert outcome.gap < outcome.tolerance and said in outcome.problem


def test_without_bitsandbytes_its_checks_are_skipped(outcome_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    quantised.kernels.cache_clear()
    outcome = outcome_of("quantised/nf4")
    assert "needs bitsandbytes" in outcome.skipped and outcome.gap is None
