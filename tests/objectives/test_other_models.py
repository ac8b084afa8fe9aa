"""The reference, the teacher, and the run that one starts from."""

import gc
import json
import math
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer, PreTrainedModel

import finetune
from finetune.api import evaluate
from finetune.commands import trainable
from finetune.config.verb_settings import EvaluateSettings
from finetune.errors import InputError
from finetune.objectives.scoring import SequenceScorer
from tests.adapters.methods import NF4, save_dense_base
from tests.objectives.oracles import assert_has, assert_two_steps_match, oracle_for, pair_rows, with_objective
from tests.support.oracle import assert_tensors_match, trained
from tests.support.ranks import Job
from tests.support.runs import LORA, metrics, stop_at
from tests.support.tiny import write_jsonl


@pytest.fixture
def dpo(settings, brief_files):
    return with_objective(settings | brief_files, "dpo") | {"cache_dir": "cache", "max_train_step": 2}


@pytest.fixture
def distill(settings, brief_files, tiny_model):
    return with_objective(settings | brief_files, "distill", tiny_model("qwen3")) | {"max_train_step": 2}


@pytest.fixture
def scored(monkeypatch):
    """How many sequences each `prepare` has the reference score."""
    counts, score = [], SequenceScorer.__call__

    def of(settings):
        counts.clear()
        finetune.prepare(**settings)
        return sum(counts)

    monkeypatch.setattr(SequenceScorer, "__call__", lambda *given: counts.append(len(found := score(*given))) or found)
    return of


def test_the_reference_is_scored_once_and_only_for_rows_that_the_run_reaches(dpo, scored, tiny_model):
    assert scored(dpo) == 2 * (8 + 3)
    assert scored(dpo | {"lr": 0.1}) == scored(dpo | LORA | {"objective": "ipo", "beta": 0.5}) == 0
    assert scored(dpo | {"max_train_step": 0}) == 2 * 3
    for other in ({"model_name": tiny_model("llama2")}, {"reference_model": tiny_model("qwen3")}, LORA | NF4):
        assert scored(dpo | other) == 2 * (8 + 3)
    assert scored(dpo | {"objective": "simpo", "cache_dir": "other"}) == 0


def test_a_damaged_cache_is_scored_again(dpo, scored):
    scored(dpo)
    [path] = Path("cache/references").iterdir()
    content = path.read_bytes()
    for damaged in (content[:100], content[:300] + bytes([content[300] ^ 1]) + content[301:], b""):
        path.write_bytes(damaged)
        assert scored(dpo) == 2 * (8 + 3)


def test_another_reference_is_gone_before_the_trained_model_loads(dpo, tiny_model, monkeypatch):
    def references():
        return sum(
            isinstance(each, PreTrainedModel) and each.config.model_type == "mistral" for each in gc.get_objects()
        )

    gc.collect()
    before, found, build = references(), [], trainable.build_model
    monkeypatch.setattr(trainable, "build_model", lambda *given: found.append(references()) or build(*given))
    assert_two_steps_match(dpo | {"reference_model": tiny_model("mistral")})
    assert found == [before]


@pytest.mark.parametrize("flag", ["reference_model", "teacher_model"])
def test_a_resume_with_other_weights_in_their_place_is_refused(dpo, distill, tiny_model, flag):
    settings = (dpo if flag == "reference_model" else distill) | {flag: shutil.copytree(tiny_model(), "other")}
    stop_at(settings, 1)
    shutil.copytree(tiny_model("llama2"), "other", dirs_exist_ok=True)
    with pytest.raises(InputError, match=f"the {flag.removesuffix('_model')}'s weights differ"):
        finetune.prepare(**settings | {"resume_from_checkpoint": "auto"})


@pytest.mark.parametrize("method", [{}, LORA, LORA | NF4], ids=["full", "lora", "qlora"])
def test_a_supervised_runs_folder_is_the_start_and_the_reference(settings, brief_files, dpo, method):
    first = finetune.prepare(
        **settings | brief_files | method | {"output_dir": "sft", "chat_template": "plain", "lr": 0.01}
    )
    first.train()
    second = finetune.prepare(**dpo | {"model_name": "sft"})
    assert_tensors_match(trained(second.model), trained(first.model), 0)
    assert second.tokenizer.decode(second.train_dataloader.dataset[0]["input_ids"]).startswith("<s>User:\n")
    results = second.train()
    assert metrics("out")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)

    evaluated, _ = evaluate(EvaluateSettings(checkpoint="out"), generation_samples=0)
    assert_has(evaluated, {key: results[key] for key in ("eval_loss", "eval_reward_margin", "eval_reward_chosen")})
    assert evaluated["base"]["eval_loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_rows_that_are_prompted_unlike_the_first_run_get_a_warning(settings, brief_files, dpo, capsys):
    finetune.main(**settings | brief_files | {"output_dir": "sft", "max_train_step": 1})
    finetune.prepare(**dpo | {"model_name": "sft"})
    assert "These rows are prompted otherwise" in capsys.readouterr().err
    rows = [{"dialogue": row.pop("prompt"), **row} for row in pair_rows("train", 4)]
    finetune.prepare(**dpo | {"model_name": "sft", "dataset": write_jsonl("same.jsonl", rows), "run_validation": False})
    assert "prompted otherwise" not in capsys.readouterr().err


def test_the_template_that_a_whole_run_saved_is_its_prompt(settings, brief_files, dpo, capsys):
    finetune.main(**settings | brief_files | {"output_dir": "sft", "max_train_step": 1})
    finetune.prepare(**dpo | {"model_name": "sft", "as_chat": True})
    finetune.prepare(**settings | brief_files | {"model_name": "sft"})
    assert not re.search("prompted otherwise|has a chat template", capsys.readouterr().err)


def test_evaluate_needs_the_adapter_that_the_run_started_from(settings, brief_files, dpo):
    first = settings | brief_files | LORA | {"output_dir": "sft", "max_train_step": 2, "lr": 0.01}
    supervised, results = finetune.main(**first), finetune.main(**dpo | {"model_name": "sft"})

    def scores(**flags):
        return evaluate(EvaluateSettings(checkpoint="out"), generation_samples=0, **flags)[0]

    on_the_task = scores(objective="sft", dataset=brief_files["eval_dataset"])
    assert on_the_task["base"]["eval_loss"] == pytest.approx(supervised["eval_loss"], abs=1e-4)
    Path("sft").rename("moved")
    with pytest.raises(InputError, match="If it has moved, say where with --from_peft_checkpoint"):
        scores()
    finetune.main(**first | {"max_train_step": 1})
    with pytest.raises(InputError, match="The reference, sft, has changed"):
        scores()
    for flag in ("from_peft_checkpoint", "reference_model"):
        assert scores(**{flag: "moved"})["eval_loss"] == pytest.approx(results["eval_loss"], abs=1e-4)


def test_evaluate_needs_the_reference_that_was_named(dpo, tiny_model):
    results = finetune.main(**dpo | {"reference_model": shutil.copytree(tiny_model("qwen3"), "other")})
    assert_has(evaluate(EvaluateSettings(checkpoint="out"))[0], {"eval_loss": results["eval_loss"]})
    shutil.copytree(tiny_model("qwen2"), "other", dirs_exist_ok=True)
    with pytest.raises(InputError, match="The reference, other, has changed"):
        evaluate(EvaluateSettings(checkpoint="out"))


@pytest.mark.parametrize("start", ["sft", "sft/checkpoint-1"])
def test_a_run_that_has_no_final_model_is_no_start(settings, brief_files, dpo, start):
    unsaved = {"output_dir": "sft", "max_train_step": 1, "save_steps": 1, "save_model": False}
    finetune.main(**settings | brief_files | unsaved)
    with pytest.raises(InputError, match="not a finished run's model"):
        finetune.prepare(**dpo | {"model_name": start})


def test_a_column_of_images_is_refused_unless_it_is_ignored(dpo):
    dpo["dataset"] = write_jsonl("shown.jsonl", [row | {"images": ["a.png"]} for row in pair_rows("train", 4)])
    with pytest.raises(InputError, match=r"does not train on images.*--ignore_columns images"):
        finetune.prepare(**dpo)
    assert len(finetune.prepare(**dpo, ignore_columns="images").train_dataloader.dataset) == 4


@pytest.mark.parametrize("teacher", ["gemma2", "qwen3_moe", "lfm2", "gemma3_vision", "own_attention", "padded"])
def test_a_teacher_of_another_family(distill, tiny_model, teacher):
    assert_two_steps_match(distill | LORA | {"teacher_model": tiny_model(teacher)})


def test_a_student_with_more_padding_and_rows_that_are_cut(distill, tiny_model):
    cut = {"batching_strategy": "packing", "packing_style": "concat", "context_length": 70}
    assert_two_steps_match(distill | cut | {"model_name": tiny_model("padded"), "distill_temperature": 1.0})


def test_neither_models_whole_logits_are_made(distill, monkeypatch):
    monkeypatch.setattr("finetune.forward.head._LOGITS_PER_CHUNK", 512 * 7)
    run, rows = finetune.prepare(**distill), []
    objective = run._loop.step.objective
    of_targets = objective._of_targets
    objective._of_targets = lambda *given: rows.append({len(each) for each in given}) or of_targets(*given)
    run.train()
    assert max(set().union(*rows)) == 7


def test_a_quantised_and_sharded_teacher(distill, tiny_model, tmp_path):
    quantised = {
        "model_name": tiny_model("qwen3"),
        "quantization": "4bit",
        "quantization_config": {"quant_type": "nf4"},
    }
    dense = distill | {"teacher_model": save_dense_base(quantised, "dense")}
    oracle = oracle_for(dense, finetune.prepare(**dense))
    distill |= {"teacher_quantization": "4bit", "max_train_step": 1}
    finetune.main(**distill)
    sharded = distill | {"enable_fsdp": True, "batch_size_training": 2, "output_dir": str(tmp_path / "sharded")}
    shares = Job(2, teachers_share, sharded).results()
    for folder in ("out", "sharded"):
        assert_has(metrics(folder)[0], {"loss": oracle.backward(0)["loss"]})
    assert shares == pytest.approx([0.5, 0.5], abs=0.01)


def teachers_share(settings):
    run = finetune.prepare(**settings)
    run.train()
    weights = list(run._loop.step.objective.teacher._forward.model.parameters())
    return sum(each.to_local().numel() for each in weights) / sum(each.numel() for each in weights)


@pytest.mark.parametrize("flag", ["reference_model", "teacher_model"])
def test_another_vocabulary_is_refused_and_a_padding_token_is_not(dpo, distill, tiny_model, flag):
    settings = (dpo if flag == "reference_model" else distill) | {flag: shutil.copytree(tiny_model("padded"), "other")}
    tokenizer = AutoTokenizer.from_pretrained("other")
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained("other")
    finetune.prepare(**settings)
    rules = json.loads(Path("other/tokenizer.json").read_text())
    vocabulary = rules["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    Path("other/tokenizer.json").write_text(json.dumps(rules))
    Path("other/model.safetensors").unlink()
    with pytest.raises(InputError, match=f"--{flag} other has another vocabulary: 2 tokens differ, such as 'a'"):
        finetune.prepare(**settings)


def test_distillation_needs_a_teacher_and_never_writes_over_it(distill, tiny_model):
    with pytest.raises(InputError, match="Give that as --teacher_model"):
        finetune.prepare(**distill | {"teacher_model": None})
    with pytest.raises(InputError, match="--output_dir holds the files of --teacher_model"):
        finetune.prepare(
            **distill | {"teacher_model": shutil.copytree(tiny_model(), "out"), "overwrite_output_dir": True}
        )
