"""Other tools' names for our settings, and the settings that came with them."""

import pytest
import torch

import finetune
from finetune.cli import run_command
from finetune.config.flags import FIELDS, given_values
from finetune.config.load import load_settings
from finetune.config.other_names import ACCEPTED, DIFFERENT, RENAMED
from finetune.errors import InputError
from tests.support.runs import flags, metrics, record_gradients


def test_no_name_hides_a_setting():
    bare = {name.rpartition(".")[2] for name in FIELDS}
    assert bare.isdisjoint({*ACCEPTED, *DIFFERENT}) and set(RENAMED.values()) <= FIELDS.keys()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"learning_rate": 0.1, "num_train_epochs": 2}, {"lr": 0.1, "num_epochs": 2}),
        (
            {"gradient_checkpointing": True, "bf16": True, "fp16": False},
            {"activation_checkpointing": "true", "mixed_precision": "bf16"},
        ),
        (
            {"adapter": "qlora", "load_in_4bit": "true"},
            {"use_peft": True, "quantization": "4bit", "quantization_config.quant_type": "nf4"},
        ),
        ({"max_steps": 50, "num_train_epochs": 1}, {"max_train_step": 50, "num_epochs": 50}),
        ({"max_steps": -1, "max_grad_norm": 0}, {"max_train_step": 0, "gradient_clipping": False}),
        (
            {"optimizer": "adamw_torch", "push_to_hub": False, "warmup_steps": 0.1},
            {"optimizer": "AdamW", "push_to_hub": None, "warmup_ratio": 0.1},
        ),
        ({"max_grad_norm": "0.3"}, {"gradient_clipping": True, "gradient_clipping_threshold": 0.3}),
        ({"per_device_train_batch_size": 2}, {"batch_size_training": 2, "batching_strategy": "padding"}),
        ({"micro_batch_size": 2, "sample_packing": True}, {"batch_size_training": 2, "batching_strategy": "packing"}),
        ({"report_to": ["tensorboard"], "val_set_size": 0.1}, {"use_tensorboard": True, "holdout_size": 0.1}),
    ],
)
def test_they_are_translated(theirs, ours):
    assert given_values(load_settings({"base_model": "a/b"} | theirs)) == {"model_name": "a/b"} | ours


def test_on_the_command_line_and_over_a_config(tiny_model, capsys):
    given = ["--model_name_or_path", tiny_model(), "--config", "demo", "--gradient_checkpointing", "--epochs", "1"]
    assert run_command(["plan", *given, "--load_in_4bit"]) == 0
    assert "17 steps" in (shown := capsys.readouterr().out) and "2 of its 2 layers recomputed" in shown
    assert run_command([*given, "--num_epochs", "2"]) == 2
    assert "--epochs and --num_epochs both set" in capsys.readouterr().err


def test_what_a_name_brings_along_gives_way_to_a_config(tmp_path):
    (config := tmp_path / "a.yaml").write_text("batching_strategy: packing\nquantization: 4bit\nquant_type: fp4")
    given = {"config": config, "model_name": "a/b", "use_peft": True}
    found = load_settings(given | {"per_device_train_batch_size": 2, "load_in_4bit": True})
    assert (found.batching_strategy, found.quantization_config.quant_type) == ("packing", "fp4")
    assert load_settings(given | {"load_in_4bit": False}).quantization is None


def test_all_unknown_flags_are_answered_at_once(capsys):
    unknown = {"eval_strategy": "steps", "learning_rat": 1, "frobnicate": 2}
    with pytest.raises(InputError) as refusal:
        load_settings(unknown)
    assert run_command(flags(unknown)) == 2
    for said in (capsys.readouterr().err, str(refusal.value)):
        assert all(part in said for part in ("Use --eval_steps", "Did you mean --lr?", "--frobnicate. --help all"))


@pytest.mark.parametrize("optimizer", ["AdamW", "anyprecision"])
def test_adams_constants_and_the_warm_ups_share(settings, optimizer):
    constants = {"adam_beta1": 0.5, "adam_beta2": 0.6, "adam_epsilon": 1e-2}
    run = finetune.prepare(
        **settings | constants | {"warmup_ratio": 0.4, "lr_scheduler": "constant", "optimizer": optimizer}
    )
    weight, gradients = run.model.lm_head.weight.detach().clone(), record_gradients(run)
    run.train()
    rates = [line["learning_rate"] for line in metrics("out")]
    assert rates == pytest.approx([1e-3 / 3, 2e-3 / 3, *[1e-3] * 4])
    plain = torch.optim.AdamW([weight], betas=(0.5, 0.6), eps=1e-2, weight_decay=0)
    for rate, own in zip(rates, gradients, strict=True):
        weight.grad, plain.param_groups[0]["lr"] = own["lm_head.weight"], rate
        plain.step()
    torch.testing.assert_close(run.model.lm_head.weight.detach(), weight, rtol=0, atol=2e-5)


def test_the_hold_outs_size(settings):
    del settings["eval_dataset"]
    assert [len(finetune.prepare(**settings, holdout_size=size).eval_dataloader.dataset) for size in (0.3, 5)] == [3, 5]
    with pytest.raises(InputError, match="leaves none of a source's 11 rows"):
        finetune.prepare(**settings, holdout_size=11)
