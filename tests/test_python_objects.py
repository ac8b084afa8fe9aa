"""What `prepare` takes beside flags, and `finetune.load`."""

import copy
from pathlib import Path

import pandas as pd
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import finetune
from finetune import build
from finetune.cli import run_command
from finetune.errors import InputError
from tests.support.ranks import Job
from tests.support.runs import LORA, METHODS, metrics, record_of, stop_at, weights_file
from tests.support.tiny import brief_rows


@pytest.fixture
def settings(settings, brief_files):
    return settings | brief_files | {"num_epochs": 1, "max_new_tokens": 4}


def loaded(settings):
    name = settings["model_name"]
    objects = {"model": AutoModelForCausalLM.from_pretrained(name), "tokenizer": AutoTokenizer.from_pretrained(name)}
    return {key: value for key, value in settings.items() if key != "model_name"} | objects


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ["smollm", "qwen3_moe"])
def test_a_loaded_model_trains_as_its_files_do_and_stays_as_it_is(settings, tiny_model, family, method, monkeypatch):
    settings |= METHODS[method] | {"model_name": tiny_model(family)}
    finetune.main(**settings | {"output_dir": "by_name"})
    monkeypatch.setattr(build, "load_model", None)
    given = loaded(settings)
    before = copy.deepcopy(given["model"].state_dict())
    run = finetune.prepare(**given)
    run.train()
    assert weights_file("out") == weights_file("by_name") and not list(Path("out").glob("base-*"))
    torch.testing.assert_close(given["model"].state_dict(), before, rtol=0, atol=0)
    ours, theirs = (model.get_input_embeddings().weight for model in (run.model, given["model"]))
    assert (ours.data_ptr() == theirs.data_ptr()) == (method == "lora")


def test_one_that_no_files_hold_is_kept_with_the_run(settings):
    given = loaded(settings) | {"peft_config": LoraConfig(r=2, lora_alpha=6, target_modules=["o_proj", "up_proj"])}
    given["tokenizer"].add_tokens(["<team>"])
    given["model"].resize_token_embeddings(513)
    given["model"].lm_head.weight.data *= 0.5
    whole = finetune.main(**given | {"output_dir": "whole"})
    stop_at(given, 1)
    finetune.main(**given | {"resume_from_checkpoint": "auto"})
    assert record_of("out") == record_of("whole") and len(list(Path("out").glob("base-model-*"))) == 1
    reopened = finetune.load("out")
    assert reopened.evaluate()["eval_loss"] == pytest.approx(whole["eval_loss"], abs=1e-5)
    adapter = reopened.model.active_peft_config
    assert (adapter.r, adapter.lora_alpha, adapter.lora_dropout, len(reopened.tokenizer)) == (2, 6, 0, 513)
    assert run_command(["export", "--checkpoint", "out", "--output_dir", "merged"]) == 0
    assert torch.equal(AutoModelForCausalLM.from_pretrained("merged").lm_head.weight, given["model"].lm_head.weight)


def test_refusals(settings):
    given = loaded(settings)
    for changes, message in (
        ({"peft_config": LoraConfig(layers_to_transform=[0], target_modules=["q_proj"])}, "sets layers_to_transform"),
        ({"peft_config": LoraConfig(target_modules=".*_proj")}, "is a pattern"),
        ({"peft_config": LoraConfig(), "r": 4}, "and lora_config.r both say"),
        ({"peft_config": LoraConfig(), "use_peft": False}, "and use_peft both say"),
        ({"model_name": "other"}, "both say what to tune"),
        ({"callbacks": [object()]}, "A callback is a function"),
        ({"model": get_peft_model(copy.deepcopy(given["model"]), LoraConfig())}, "has an adapter already"),
        ({"formatting_func": lambda row: row["absent"]}, r"train.jsonl, line 1. .*line \d+: KeyError"),
        ({"formatting_func": len}, "returned int for"),
    ):
        with pytest.raises(InputError, match=message):
            finetune.prepare(**given | changes)


def test_a_function_formats_the_rows(settings, capsys):
    finetune.main(**settings | {"output_dir": "plain"})

    def as_pair(row):
        return (
            {"prompt": f"Summarize this dialog:\n{row['Talk']}\n---\nSummary:\n", "completion": row["Gist"]}
            if row["Gist"]
            else None
        )

    def renamed(split, count):
        return [{"Talk": row["dialogue"], "Gist": row["summary"]} for row in brief_rows(split, count)]

    rows = {"dataset": [*renamed("train", 11), {"Talk": "?", "Gist": ""}], "eval_dataset": renamed("validation", 3)}
    results = finetune.main(**settings | rows | {"formatting_func": as_pair})
    assert record_of("out") == record_of("plain") and "formatting_func returned None" in capsys.readouterr().err
    again = finetune.load("out").evaluate(rows["eval_dataset"], formatting_func=as_pair)
    assert again["eval_loss"] == pytest.approx(results["eval_loss"], abs=1e-5)
    finetune.load("out").generate("Hi")
    assert run_command(["generate", "--checkpoint", "out", "--prompt", "Hi"]) == 0
    assert capsys.readouterr().err.count("Write them as that function did") == 2


def test_data_frames_are_evaluated_and_answered(settings):
    rows = brief_rows("validation", 3)
    results, frame = finetune.main(**settings | {"eval_dataset": pd.DataFrame(rows)}), pd.DataFrame(rows)
    run = finetune.load("out")
    assert run.evaluate(frame)["eval_loss"] == pytest.approx(results["eval_loss"], abs=1e-5)
    assert run.generate(frame) == run.generate(rows)


def test_a_function_with_a_built_in_name_is_scored_apart_and_can_choose_the_best(settings):
    def exact_match(completions, **_):
        return [7.0] * len(completions)

    results = finetune.main(**settings, best_metric=exact_match)
    assert (results["own_exact_match"], results["exact_match"]) == (7, 0)
    assert '"eval_score": 7' in Path("out/metrics.jsonl").read_text()


def stop_on_the_last_rank(settings):
    is_last = torch.distributed.is_initialized
    results = finetune.main(
        **settings, callbacks=lambda line: line["step"] == 2 and is_last() and torch.distributed.get_rank() == 1
    )
    return results["steps"]


def test_callbacks_see_every_line_and_can_end_the_run(settings, tmp_path):
    seen = []
    run = finetune.prepare(**settings, callbacks=[seen.append, lambda line: 7, lambda line: line["step"] == 2])
    results = run.train()
    assert (results["steps"], results["stopped_early"]) == (2, True) and Path("out/model.safetensors").exists()
    assert seen == metrics("out", "step") and seen[-1] == {"step": 2, "eval_loss": results["eval_loss"]}
    assert run.train()["steps"] == 3
    on_two = settings | {"batch_size_training": 2, "output_dir": str(tmp_path / "two")}
    assert Job(2, stop_on_the_last_rank, on_two).results() == [2, 2]


def test_a_run_and_its_folder_evaluate_other_rows_and_answer_lists(settings):
    run, rows = finetune.prepare(**settings | LORA), brief_rows("validation", 9)[4:]
    own = run.train()["eval_loss"]
    reopened = finetune.load(Path("out"))
    compared = reopened.evaluate(rows, compare=True, generation_samples="all")
    assert run.evaluate(rows)["eval_loss"] == pytest.approx(compared["eval_loss"], abs=1e-5) != own
    assert compared["generated"] == 5 and compared["base"]["eval_loss"] > compared["eval_loss"]
    prompts = [rows[0]["dialogue"], rows[1], rows[2]["dialogue"]]
    assert run.generate(prompts) == reopened.generate(prompts) == list(map(run.generate, prompts))
    first, again, other = (run.generate(prompts, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other and run.generate([]) == []
