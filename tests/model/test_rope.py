"""--rope_scaling, against plain transformers with the config written out by hand."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import finetune
from finetune.cli import run_command
from finetune.commands.export import export_run
from finetune.commands.serve import _as_plain_model
from finetune.config.load import load_settings
from finetune.config.verb_settings import ExportSettings, ServeSettings
from finetune.errors import InputError
from finetune.runs.other_models import teacher_settings
from finetune.runs.stored import open_run
from tests.export.llamas import read, save_family
from tests.objectives.oracles import pair_rows
from tests.support.oracle import TOLERANCE, Oracle, assert_steps_match, encode_file, plain_model
from tests.support.runs import LORA, METHODS, flags, metrics
from tests.support.tiny import write_jsonl

TOKENS = torch.randint(2, 512, (1, 200), generator=torch.Generator().manual_seed(0))
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
BRIEF = {"max_train_step": 1, "generation_samples": 0, "lr": 1e-2}


def yarn(factor, theta=1e4):
    return {"rope_type": "yarn", "rope_theta": theta, "factor": factor, "original_max_position_embeddings": 64}


def llama3(factor):
    return yarn(factor, 5e5) | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def linear(factor):
    return {"rope_type": "linear", "rope_theta": 1e6, "factor": factor}


def proportional(factor):
    return linear(factor) | {"rope_type": "proportional", "partial_rotary_factor": 0.25}


def by_layer(full):
    return {"full_attention": full, "sliding_attention": PLAIN}


def rewritten(model, folder, positions, rope):
    """A copy of the model with these in its config."""
    path = Path(shutil.copytree(model, folder), "config.json").absolute()
    config = json.loads(path.read_text())
    config.get("text_config", config).update(max_position_embeddings=positions, rope_parameters=rope)
    path.write_text(json.dumps(config))
    return str(path.parent)


def assert_same_logits(model, expected):
    with torch.no_grad():
        actual, wanted = (each.eval()(input_ids=TOKENS).logits for each in (model, expected))
    torch.testing.assert_close(actual, wanted, atol=TOLERANCE, rtol=0)


def export(checkpoint, output_dir, **options):
    return export_run(ExportSettings(checkpoint=checkpoint, output_dir=output_dir, **options))


def loss_on(model, path, tokenizer):
    total = count = 0
    for tokens, prompt in encode_file(path, tokenizer):
        labels = torch.tensor([[-100] * prompt + tokens[prompt:]])
        total += model(input_ids=torch.tensor([tokens]), labels=labels).loss.item() * (len(tokens) - prompt)
        count += len(tokens) - prompt
    return total / count


@pytest.fixture
def short(tiny_model):
    """It knows 64 positions, and all the rows are longer."""
    folder = rewritten(tiny_model("llama2"), "short", 64, PLAIN)
    AutoTokenizer.from_pretrained(folder, model_max_length=64).save_pretrained(folder)
    return folder


@pytest.fixture
def by_hand(short):
    return rewritten(short, "by_hand", 512, yarn(8.0))


@pytest.fixture
def scaled(settings, short):
    return settings | {"model_name": short, "rope_scaling": 8, "context_length": 512}


@pytest.mark.parametrize(
    ("family", "positions", "own", "stretched_positions", "stretched"),
    [
        ("qwen3", 64, PLAIN, 256, yarn(4.0)),
        ("llama2", 128, yarn(2.0), 512, yarn(8.0)),
        ("llama2", 64, yarn(2.0), 512, yarn(8.0)),  # as Qwen's model cards have it added
        ("llama2", 128, yarn(None), 512, yarn(8.0)),
        ("llama2", 128, yarn(2.0) | {"attention_factor": 1 + 0.1 * math.log(2)}, 512, yarn(8.0)),
        ("llama2", 128, linear(2.0), 512, linear(8.0)),
        ("llama3", 128, llama3(2.0), 512, llama3(8.0)),
        ("gemma3", 64, by_layer(PLAIN), 256, by_layer(yarn(4.0))),
        ("gemma3_vision", 128, by_layer(linear(2.0)), 512, by_layer(linear(8.0))),
        ("gemma4", 64, by_layer(proportional(1.0)), 256, by_layer(proportional(4.0))),
        ("qwen3_5", 64, PLAIN | {"partial_rotary_factor": 0.5}, 256, yarn(4.0) | {"partial_rotary_factor": 0.5}),
    ],
)
def test_each_kind_is_stretched_and_saved(settings, tiny_model, family, positions, own, stretched_positions, stretched):
    base = rewritten(tiny_model(family), "base", positions, own)
    expected = plain_model(rewritten(base, "by_hand", stretched_positions, stretched))
    with pytest.raises(AssertionError):
        assert_same_logits(plain_model(base), expected)
    assert_same_logits(finetune.load(base, rope_scaling=4, mixed_precision="no", device="cpu").model, expected)
    finetune.main(**settings | BRIEF | {"model_name": base, "rope_scaling": 4, "lr": 1e-12, "run_validation": False})
    assert_same_logits(saved := plain_model("out"), expected)
    assert saved.config.get_text_config().max_position_embeddings == stretched_positions


@pytest.mark.parametrize("method", METHODS)
def test_the_steps_match_the_oracle(scaled, by_hand, method):
    settings = scaled | METHODS[method] | {"num_epochs": 1, "generation_samples": 0, "rope_scaling": 8}
    run = finetune.prepare(**settings | {"context_length": 640})
    expected = Oracle(settings | {"model_name": by_hand}, run).train()
    run.train()
    assert_steps_match(metrics("out"), expected)
    assert json.loads(Path("out/run.json").read_text())["execution"]["path"] == "fast"


@pytest.mark.parametrize("method", METHODS)
def test_all_that_opens_a_run_scales_it_once(scaled, by_hand, tokenizer, method, capsys):
    finetune.main(**scaled | METHODS[method] | BRIEF | {"context_length": 640})
    assert ("peft's files cannot hold --rope_scaling 8" in capsys.readouterr().err) == (method == "lora")
    if method == "lora":
        expected = PeftModel.from_pretrained(plain_model(by_hand), "out")
    else:
        expected = AutoModelForCausalLM.from_pretrained("out", config=AutoConfig.from_pretrained(by_hand))
    for number, checkpoint in enumerate(("out", "out/checkpoint-1")):
        for given in ({}, {"rope_scaling": 8}):
            assert_same_logits(finetune.load(checkpoint, **given).model, expected)
        assert_same_logits(plain_model(merged := export(checkpoint, f"merged-{number}")), expected)
        config = json.loads((merged / "config.json").read_text())
        assert config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == yarn(8.0)  # for transformers 4
        assert AutoTokenizer.from_pretrained(merged).model_max_length == config["max_position_embeddings"] == 512
    assert AutoTokenizer.from_pretrained("out").model_max_length == 512
    assert_same_logits(finetune.load("merged-0", rope_scaling=8, mixed_precision="no").model, expected)
    _as_plain_model(open_run("out"), ServeSettings(checkpoint="out"), Path("served"))
    assert_same_logits(plain_model("served"), expected)
    results = finetune.load("out").evaluate(compare=True)
    wanted = [loss_on(each, scaled["eval_dataset"], tokenizer) for each in (expected, plain_model(by_hand))]
    assert [results["eval_loss"], results["base"]["eval_loss"]] == pytest.approx(wanted, abs=TOLERANCE)


def test_a_config_without_a_head_size(settings, tiny_model):
    base = rewritten(tiny_model("mixtral"), "base", 64, PLAIN)
    config = AutoConfig.from_pretrained(base, head_dim=8, max_position_embeddings=256, rope_parameters=yarn(4.0))
    finetune.main(**settings | BRIEF | {"model_name": base, "rope_scaling": 4, "run_validation": False})
    assert_same_logits(plain_model("out"), AutoModelForCausalLM.from_pretrained("out", config=config))


def test_a_bare_adapter_does_not_lose_it(scaled, settings, short, by_hand, capsys):
    finetune.main(**scaled | LORA | BRIEF)
    expected = PeftModel.from_pretrained(plain_model(by_hand), "out")
    capsys.readouterr()
    export("out", "adapter", format="adapter")
    assert "finetune export --checkpoint adapter --output_dir adapter-merged" in capsys.readouterr().err
    [usage] = re.findall("```python\n(.*?)```", Path("adapter/README.md").read_text(), re.DOTALL)
    exec(usage.replace("FOLDER", "adapter"), names := {})
    assert_same_logits(names["model"], expected)
    assert_same_logits(finetune.load("adapter", mixed_precision="no").model, expected)
    assert_same_logits(plain_model(export("adapter", "merged")), expected)
    further = settings | BRIEF | {"model_name": short, "use_peft": True, "from_peft_checkpoint": "adapter"}
    run = finetune.prepare(**further | {"output_dir": "further"})
    assert_same_logits(run.model, expected)
    run.train()
    resumed = finetune.prepare(**further | {"output_dir": "further", "resume_from_checkpoint": "auto"})
    assert_same_logits(resumed.model, PeftModel.from_pretrained(plain_model(by_hand), "further"))
    capsys.readouterr()
    other = finetune.prepare(**further | {"output_dir": "other", "rope_scaling": 16})
    assert "trained with --rope_scaling 8, and now gets 16" in capsys.readouterr().err
    assert other.model.config.rope_parameters == yarn(16.0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("given", "factor"), [({}, 8.0), ({"rope_scaling": 8}, 8.0), ({"rope_scaling": 16}, 16.0)])
def test_a_run_that_starts_from_another(scaled, method, given, factor):
    finetune.main(**scaled | METHODS[method] | BRIEF | {"run_validation": False})
    pairs = {"objective": "simpo", "dataset": write_jsonl("pairs.jsonl", pair_rows("train", 4))}
    config = finetune.prepare(model_name="out", output_dir="next", device="cpu", **pairs, **given).model.config
    assert (config.rope_parameters, config.max_position_embeddings) == (yarn(factor), 64 * factor)


def test_a_whole_model_cannot_be_unscaled_and_a_resumed_run_cannot_change(scaled):
    finetune.main(**scaled | BRIEF)
    with pytest.raises(InputError, match="part of the config that out was saved with"):
        finetune.load("out", rope_scaling=None)
    for other in (4, None):
        with pytest.raises(InputError, match=r"Cannot resume .*--rope_scaling is .* \(it was 8.0\)"):
            finetune.prepare(**scaled | BRIEF | {"rope_scaling": other, "resume_from_checkpoint": "auto"})


def test_a_loaded_model_is_scaled_once_and_stays_as_it_is(scaled, short, by_hand, tokenizer):
    del scaled["model_name"]
    model = plain_model(short)
    run = finetune.prepare(**scaled, model=model)
    assert_same_logits(run.model, plain_model(by_hand))
    assert model.config.rope_parameters == PLAIN and not list(Path().glob("out/base-model-*"))
    again = finetune.prepare(**scaled | {"output_dir": "again"}, model=run.model, tokenizer=tokenizer)
    assert_same_logits(again.model, plain_model(by_hand))


@pytest.mark.parametrize("is_named", [False, True])
def test_the_reference_is_scaled_alike(scaled, short, is_named):
    """At the start the loss is ln 2 only if it is. The unscaled run leaves its scores in the cache."""
    pairs = write_jsonl("pairs.jsonl", pair_rows("train", 4))
    settings = scaled | BRIEF | {"objective": "dpo", "dataset": pairs, "eval_dataset": pairs}
    settings |= {"reference_model": short} if is_named else {}
    finetune.main(**settings | {"rope_scaling": None, "output_dir": "unscaled"})
    results = finetune.main(**settings)
    assert metrics("out")[0]["loss"] == pytest.approx(math.log(2), abs=TOLERANCE)
    assert finetune.load("out").evaluate()["eval_loss"] == pytest.approx(results["eval_loss"], abs=TOLERANCE)


def test_a_teacher_has_only_its_own_scaling(scaled, short, capsys):
    distilling = scaled | {"objective": "distill", "teacher_model": short}
    assert teacher_settings(load_settings(distilling)).rope_scaling is None
    assert run_command(["plan", *flags(distilling)]) == 0
    assert f"{short} knows 64. Lower --context_length" in capsys.readouterr().err
    finetune.main(**scaled | LORA | BRIEF | {"rope_scaling": 4})
    assert teacher_settings(load_settings(distilling | {"teacher_model": "out"})).rope_scaling == 4


def test_the_warning_names_the_factor_that_covers_the_rows(settings, short, tiny_model, tokenizer, capsys):
    def warnings(model, *more):
        assert run_command(["plan", *flags(settings | {"model_name": model}), *more]) == 0
        return re.findall("A sample has .*", capsys.readouterr().err)

    longest = max(len(tokens) for tokens, _ in encode_file(settings["dataset"], tokenizer))
    factor, start = math.ceil(longest / 64), f"A sample has {longest} tokens and the model knows"
    remedy = f"Give --rope_scaling {factor}, or lower --context_length."
    assert warnings(short) == [f"{start} 64. {remedy}"]
    assert warnings(short, "--rope_scaling", "1.5") == [f"{start} 96. {remedy}"]
    assert warnings(short, "--rope_scaling", str(factor)) == []
    assert warnings(rewritten(short, "from_its_card", 64, yarn(16.0))) == []
    assert warnings(tiny_model("dynamic_rope")) == [f"{start} 64. Lower --context_length."]


def test_gguf_has_it_or_refuses(settings, tokenizer):
    for family in ("granite", "gemma2"):
        save_family(family, tokenizer, family)
        finetune.main(
            **settings | LORA | BRIEF | {"model_name": family, "rope_scaling": 4, "output_dir": f"{family}-run"}
        )
    positions = AutoConfig.from_pretrained("granite").max_position_embeddings
    fields, _ = read(export("granite-run", "gguf", format="gguf"))
    keys = ("context_length", "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length")
    assert [fields[f"granite.{key}"] for key in keys] == [4 * positions, "yarn", 4, positions]
    with pytest.raises(InputError, match="yarn RoPE scaling in a gemma2 model"):
        export("gemma2-run", "refused", format="gguf")


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("phi3", "it has longrope RoPE scaling"),
        ("phi4", "no YaRN for phi3 models"),
        ("dynamic_rope", "it has dynamic RoPE scaling"),
        ("own_attention", "this bloom model has no rotary embedding"),
        ("dropout_in_layers", "this opt model has no rotary embedding"),
    ],
)
def test_models_that_cannot_be_stretched(settings, tiny_model, family, cause):
    with pytest.raises(InputError, match=f"{cause}.*Leave it out"):
        finetune.prepare(**settings | {"model_name": tiny_model(family), "rope_scaling": 2})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rope_scaling": 1}, "greater than 1"),
        ({"rope_scaling": "yarn"}, "the factor alone"),
        ({"rope_scaling": '{"type": "linear", "factor": 2}'}, "the factor alone"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "the factor alone"),
        ({"overrides_of_model_config": {"rope_scaling": {"factor": 2}}}, "as in --rope_scaling 4"),
    ],
)
def test_other_values_and_spellings(given, message):
    with pytest.raises(InputError, match=message):
        load_settings({"model_name": "a/b"} | given)
