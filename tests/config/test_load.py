from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

from finetune.config.config_files import bundled_configs
from finetune.config.flags import FIELDS
from finetune.config.load import load_settings, notices
from finetune.errors import InputError


def load(**given):
    return load_settings({"model_name": "m", **given})


def test_the_cookbooks_defaults():
    defaults = {
        "dataset": "samsum_dataset",
        "batching_strategy": "packing",
        "context_length": 4096,
        "batch_size_training": 4,
        "val_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": False,
        "gradient_clipping_threshold": 1.0,
        "num_epochs": 3,
        "max_train_step": 0,
        "max_eval_step": 0,
        "lr": 1e-4,
        "weight_decay": 0.0,
        "gamma": 0.85,
        "seed": 42,
        "run_validation": True,
        "use_peft": False,
        "save_model": True,
    }
    settings = load()
    assert settings.model_dump(include=set(defaults)) == defaults
    lora = settings.lora_config
    assert (lora.r, lora.lora_alpha, lora.lora_dropout, lora.target_modules) == (8, 32, 0.05, ("q_proj", "v_proj"))


@pytest.mark.parametrize("given", [{"r": 4}, {"lora_config.r": "4"}, {"lora_config": {"r": 4}}])
def test_a_groups_setting_answers_to_each_of_its_names(given):
    assert load(**given).lora_config.r == 4


def test_choices_are_read_in_any_case():
    assert load(batching_strategy="PADDING").batching_strategy == "padding"


def test_flags_override_the_config_which_overrides_the_defaults():
    Path("c.yaml").write_text("train_config:\n  lr: 1e-3\nseed: 1\nlora_config:\n  r: 2\n  lora_alpha: 3\n")
    settings = load(config=Path("c.yaml"), seed=2, r=5)
    assert (settings.lr, settings.seed, settings.gamma) == (1e-3, 2, 0.85)
    assert (settings.lora_config.r, settings.lora_config.lora_alpha) == (5, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_values_are_converted_by_declared_type(encoding):
    lines = ["output_dir: 2024_01", "mixed_precision: no", "use_peft: no", "eval_dataset:", "target_modules: [a, b]"]
    Path("c.yaml").write_text("\r\n".join(lines), encoding=encoding)
    settings = load(config="c.yaml")
    assert (settings.output_dir, settings.mixed_precision, settings.use_peft) == ("2024_01", "no", False)
    assert (settings.eval_dataset, settings.lora_config.target_modules) == (None, ("a", "b"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: 1\nlr: 2\n", "line 2: lr is set twice"),
        ("lr: [1\n", "line 2"),
        ("- lr\n", "does not hold settings"),
        ("num_epoch: 1\n", r"In c\.yaml: .* Did you mean --num_epochs"),
    ],
)
def test_a_bad_config_is_explained(content, message):
    Path("c.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        load(config="c.yaml")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lr": "nan"}, "--lr cannot be 'nan'"),
        ({"num_epochs": 1.5}, "--num_epochs cannot be 1.5"),
        ({"num_epochs": True}, "should be a number"),
        ({"batching_strategy": "pack"}, "'packing' or 'padding'"),
        ({"target_modules": ""}, "should not be empty"),
        ({"use_fp16": True, "mixed_precision": "bf16"}, "contradicts"),
        ({"model_dtype": "fp16"}, "underflows"),
        ({"model_dtype": "bf16", "use_fp16": True}, "cannot be computed in fp16"),
        ({"use_peft": True, "inference_mode": True}, "nothing would train"),
        ({"lora_config": 4}, "is a group of settings"),
        ({"learning_rat": 1}, r"Did you mean --lr\?"),
        ({"fsdp_config.optimizer": "SGD"}, "'AdamW', 'anyprecision' or 'adamw_8bit'"),
        ({"early_stopping_patience": 2, "run_validation": False}, "patience goes by the evaluation loss"),
        ({"final_model": "best", "run_validation": False}, "best goes by the evaluation loss"),
        ({"config": "missing"}, "one of: demo"),
    ],
)
def test_bad_settings_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        load(**given)


def test_a_setting_without_effect_gets_a_notice():
    assert not list(notices(load(use_peft=True, r=4)))
    automatic, unused = notices(load(r=4, one_gpu=True))
    assert automatic.startswith("--one_gpu is no longer needed")
    assert unused == "--lora_config has no effect without --use_peft."


@pytest.mark.parametrize("name", bundled_configs())
def test_bundled_configs_are_found_by_name_and_every_line_counts(name):
    assert not list(notices(load_settings({"config": name, "model_name": "any"}, trains=False)))


def test_torchrun_passes_on_every_flag():
    arguments = [part for name in ["config", *FIELDS] for part in (f"--{name}", "1")]
    assert get_args_parser().parse_args(["-m", "finetune", *arguments]).training_script_args == arguments
