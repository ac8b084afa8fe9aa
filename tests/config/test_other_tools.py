"""accelerate's and DeepSpeed's settings, translated."""

import json
from pathlib import Path

import pytest

from finetune.config.load import load_settings, notices
from finetune.errors import InputError
from finetune.tracking.console import start_logging

AS_TRANSFORMERS_SUGGESTS = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 16, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {"type": "WarmupLR", "params": dict.fromkeys(["warmup_min_lr", "warmup_num_steps"], "auto")},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "contiguous_gradients": True,
        "sub_group_size": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "flops_profiler": {"enabled": False, "profile_step": 1},
    "steps_per_print": 2000,
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping", "train_batch_size"], "auto"),
}


def with_zero(config, **flags):
    Path("zero.json").write_text(json.dumps(config))
    return load_settings({"model_name": "m", "deepspeed": "zero.json", **flags})


def test_a_usual_zero_config_is_translated_in_one_line(capsys):
    start_logging()
    settings = with_zero(AS_TRANSFORMERS_SUGGESTS, lr=0.5)
    fsdp = settings.fsdp_config
    assert (settings.enable_fsdp, fsdp.strategy, fsdp.fsdp_cpu_offload, fsdp.pin_memory) == (
        True,
        "FULL_SHARD",
        True,
        True,
    )
    assert (settings.lr, settings.mixed_precision, settings.lr_scheduler) == (0.5, "auto", "constant")
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("DeepSpeed itself does not run; zero.json is translated to --enable_fsdp true")
    assert not list(notices(settings))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"zero_optimization": {"stage": 0}}, {"enable_fsdp": False}),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": False}}, {"mixed_precision": "fp16"}),
        ({"fp16": {"enabled": False}, "bf16": {"enabled": False}}, {"mixed_precision": "no"}),
        ({"gradient_clipping": 0.3}, {"gradient_clipping": True, "gradient_clipping_threshold": 0.3}),
        ({"gradient_clipping": 0}, {"gradient_clipping": False}),
        ({"train_batch_size": 24, "train_micro_batch_size_per_gpu": 3}, {"gradient_accumulation_steps": 4}),
        ({"train_batch_size": 24, "gradient_accumulation_steps": 6}, {"batch_size_training": 2}),
    ],
)
def test_zero_values(config, expected, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert with_zero(config).model_dump(include=set(expected)) == expected


def test_stage_2_keeps_weights_gathered_and_a_flag_overrides_the_file(capsys):
    start_logging()
    settings = with_zero({"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}, use_fp16=True)
    assert (settings.fsdp_config.reshards, settings.requested_precision) == (False, "fp16")
    assert "(overridden: mixed_precision)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, 'offload_param.device = "nvme"'),
        ({"zero_optimization": {"stage": 4}}, "stage = 4"),
        ({"zero_optimization": {"stage": 0, "offload_optimizer": {"device": "cpu"}}}, "offload_optimizer.device"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "zero_quantized_weights"),
        ({"optimizer": {"type": "Lamb"}}, 'optimizer.type = "Lamb"'),
        ({"optimizer": {"params": {"amsgrad": True}}}, "optimizer.params.amsgrad"),
        ({"scheduler": {"type": "OneCycle"}}, "scheduler.type"),
        ({"fp16": {"enabled": True, "loss_scale": 128}}, "fp16.loss_scale"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both bf16 and fp16"),
        ({"train_batch_size": 5, "gradient_accumulation_steps": 2}, "train_batch_size 5"),
        ([], "does not hold a JSON object"),
    ],
)
def test_what_has_no_equivalent_is_refused_by_name(config, named):
    with pytest.raises(InputError, match=named):
        with_zero(config)


@pytest.mark.parametrize(
    ("strategy", "reshard", "expected"),
    [
        ("FULL_SHARD", "true", ("FULL_SHARD", True)),
        ("FULL_SHARD", "false", ("FULL_SHARD", False)),
        ("2", "true", ("SHARD_GRAD_OP", False)),
        ("FULL_SHARD", "no_shard", ("NO_SHARD", True)),
        ("HYBRID_SHARD_ZERO2", "true", ("HYBRID_SHARD", False)),
    ],
)
def test_accelerates_fsdp_variables(monkeypatch, strategy, reshard, expected):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_SHARDING_STRATEGY", strategy)
    monkeypatch.setenv("FSDP_RESHARD_AFTER_FORWARD", reshard)
    settings = load_settings({"model_name": "m"})
    assert (settings.fsdp_config.strategy, settings.fsdp_config.reshards) == expected
    assert settings.enable_fsdp and settings.recomputation == "false"


def test_accelerates_own_deepspeed_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(InputError, match="pass the ZeRO file as --deepspeed"):
        load_settings({"model_name": "m"})
