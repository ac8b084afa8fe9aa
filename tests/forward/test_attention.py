import pytest
import torch
from torch.nn import functional

import finetune
from finetune.data.micro_batches import MicroBatch, Segment, positions_in
from finetune.data.stretches import stretches_of
from finetune.forward import attention, flash_attention, flat, self_check, tiled_attention
from finetune.forward.attention import SampleLayout, per_sample_attention
from tests.support.first_step import assert_first_step_matches
from tests.support.flash import flash_backward, flash_forward, flash_on_cpu
from tests.support.kept import kept_bytes

CPU = torch.device("cpu")


@pytest.fixture
def flash():
    with flash_on_cpu():
        yield


def batch_of(samples, device=CPU):
    segments = [Segment(*[torch.tensor(tokens)] * 2) for tokens in samples]
    return MicroBatch.of(segments, device, least_saving=0)


def dense_visibility(batch, samples, window):
    """Each flat token stands for one distinct prefix, and sees the tokens that stand for its own prefixes."""
    prefixes = [tuple(tokens[: stop + 1]) for tokens in samples for stop in range(len(tokens))]
    place = dict(zip(prefixes, batch.target_positions.tolist(), strict=True))
    assert sorted(place.values()) == list(range(batch.input_ids.numel()))
    visible = torch.zeros(len(place), len(place), dtype=torch.bool)
    for tokens in samples:
        path = [place[tuple(tokens[: stop + 1])] for stop in range(len(tokens))]
        for depth, own in enumerate(path):
            visible[own, path[max(0, depth + 1 - (window or len(path))) : depth + 1]] = True
    return visible


SAMPLES = {
    "apart": [[number] * length for number, length in enumerate((1, 300, 7, 8, 130))],
    "shared": [[1] * 200 + [2] * 150, [3] * 5, [1] * 200 + [2] * 9 + [4] * 140, [1] * 30, [1] * 30 + [5], [3] * 5],
    # Documents behind one system prompt, each with several short questions; and single tokens behind a prefix.
    "tree": [[1] * 70 + [document] * 90 + [ask] * ask for document in (2, 3) for ask in range(4, 9)]
    + [[9] * 40 + [last] for last in range(3)],
}


@pytest.mark.parametrize("window", [None, 1, 7, 150])
@pytest.mark.parametrize("samples", SAMPLES)
@pytest.mark.parametrize("kernel", ["cpu", "sdpa", "flash's arguments", pytest.param("flash", marks=pytest.mark.gpu)])
def test_each_kernel_equals_a_dense_masked_attention(kernel, samples, window, monkeypatch, flash):
    device, dtype, noise = (torch.device("cuda"), torch.half, 2e-2) if kernel == "flash" else (CPU, torch.float32, 1e-5)
    batch = batch_of(SAMPLES[samples], device)
    if kernel == "sdpa":
        monkeypatch.setattr(attention, "tile_queries", lambda _: 100)
        monkeypatch.setattr("finetune.forward.tiled_attention.LONGEST_KEPT", 200)
        monkeypatch.setattr(attention, "cpu_attention", lambda *given: tiled_attention.sdpa_attention(*given, 0))
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, batch.input_ids.numel(), 8, requires_grad=True) for heads in (6, 2, 2)]
    visible = dense_visibility(batch, SAMPLES[samples], window)
    expected = functional.scaled_dot_product_attention(*inputs, visible, scale=0.3, enable_gqa=True).transpose(1, 2)
    options = {"sample_layout": SampleLayout(batch, flash="flash" in kernel), "scaling": 0.3, "sliding_window": window}
    actual = per_sample_attention(None, *(each.to(device, dtype) for each in inputs), None, **options)[0].cpu().float()
    upstream = torch.randn_like(expected)
    found, wanted = ((output, torch.autograd.grad(output, inputs, upstream)) for output in (actual, expected))
    torch.testing.assert_close(found, wanted, atol=noise, rtol=noise)


@pytest.mark.parametrize(("ranks", "most"), [(1, 90), (2, None), (3, 40)])
@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("samples", SAMPLES)
@pytest.mark.parametrize("kernel", ["cpu", "sdpa", "flash"])
def test_each_kernel_takes_the_pieces_of_a_tile_or_a_rank(kernel, samples, window, ranks, most, monkeypatch, flash):
    batch = batch_of(SAMPLES[samples])
    if kernel == "sdpa":
        monkeypatch.setattr(attention, "cpu_attention", lambda *given: tiled_attention.sdpa_attention(*given, 0))
    torch.manual_seed(0)
    tokens, visible = batch.input_ids.numel(), dense_visibility(batch, SAMPLES[samples], window)
    inputs = [torch.randn(1, heads, tokens + -tokens % ranks, 8, requires_grad=True) for heads in (6, 2, 2)]
    real = (each[:, :, :tokens] for each in inputs)
    expected = functional.scaled_dot_product_attention(*real, visible, enable_gqa=True).transpose(1, 2)
    actual = torch.zeros(1, inputs[0].shape[2], 6, 8)
    for stretch in stretches_of(batch.lengths, batch.keys, ranks, most):
        for hand in stretch.hands:
            places, so_far = positions_in(hand.places), (each[:, :, : stretch.places.stop] for each in inputs[1:])
            options = {"sample_layout": SampleLayout(batch, kernel == "flash", hand=hand), "sliding_window": window}
            actual[:, places] = per_sample_attention(None, inputs[0][:, :, places], *so_far, None, **options)[0]
    upstream = torch.randn_like(expected)
    found, wanted = ((each, torch.autograd.grad(each, inputs, upstream)) for each in (actual[:, :tokens], expected))
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("dropout", "window"), [(0.0, None), (0.1, None), (0.1, 600)], ids=["cpu", "sdpa", "window"])
def test_a_long_sample_keeps_memory_in_proportion_to_its_length(dropout, window):
    def kept(length):
        inputs = [torch.randn(1, 1, length, 4, requires_grad=True) for _ in range(3)]
        options = {"sample_layout": SampleLayout(batch_of([[1] * length])), "sliding_window": window}
        return kept_bytes(lambda: per_sample_attention(None, *inputs, None, dropout=dropout, **options))

    assert kept(4096) <= 2 * kept(2048) < 2048**2


@pytest.mark.parametrize(("kernel", "dropout"), [("flash", 0.0), ("sdpa", 0.1), ("cpu", 0.0)])
def test_a_shared_prefix_is_kept_once(kernel, dropout, flash):
    def kept(samples):
        batch = batch_of([[1] * 1100 + [number] * 4 for number in range(2, samples + 2)])
        inputs = [torch.randn(1, 2, batch.input_ids.numel(), 8, requires_grad=True) for _ in range(3)]
        layout = SampleLayout(batch, flash=kernel == "flash")
        return kept_bytes(lambda: per_sample_attention(None, *inputs, None, dropout=dropout, sample_layout=layout))

    assert kept(20) < 1.1 * kept(3)


def test_flash_attention_reads_a_long_prefix_once_for_all_that_follow_it_and_copies_a_short_one():
    def keys_read(prefix, own):
        batch = batch_of([[1] * prefix + [number] * own for number in range(2, 12)])
        plan = flash_attention.FlashPlan(batch.lengths, batch.keys, None, CPU)
        return len(plan.key_positions), plan.prefixes is not None

    assert keys_read(600, 20) == (2 * 600 + 10 * 20, True)
    assert keys_read(8, 100) == (10 * 108, False)


@pytest.mark.parametrize("header", [0, 1, 30, 900])
def test_a_common_start_does_not_make_each_question_copy_its_document(header):
    samples = [[1] * header + [document] * 600 + [ask] * 5 for document in (2, 3, 4) for ask in range(5, 37)]
    batch = batch_of(samples)
    plan = flash_attention.FlashPlan(batch.lengths, batch.keys, None, CPU)
    assert len(plan.key_positions) <= 2 * 3 * (header + 600) + 5 * len(samples)


@pytest.mark.parametrize("fault", [None, "losses", "gradients"])
def test_flash_attention_is_checked_at_the_start_and_dropped_alone(settings, monkeypatch, capsys, fault):
    calls = []

    def forward(*arguments, **options):
        calls.append(len(arguments[0]))
        output, *others = flash_forward(*arguments, **options)
        return output * (1.1 if fault == "losses" else 1), *others

    def backward(*arguments, **options):
        return tuple(each * (2 if fault == "gradients" else 1) for each in flash_backward(*arguments, **options))

    for module in (flat, self_check):
        monkeypatch.setattr(module, "has_flash", lambda *_: True)
    with flash_on_cpu(forward, backward):
        assert_first_step_matches(settings)
    said = capsys.readouterr().err
    assert (max(calls) > 500) == (not fault), "whether training used it"
    assert ("without flash attention, which" in said and f"its {fault} differ" in said) == bool(fault)


@pytest.mark.gpu
def test_on_a_gpu_nothing_is_dropped(settings, capsys):
    finetune.main(**settings | {"max_train_step": 6, "device": "cuda", "mixed_precision": "auto", "compile": True})
    assert "warning" not in capsys.readouterr().err
