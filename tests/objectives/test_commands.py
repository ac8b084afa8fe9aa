"""What `plan`, `evaluate`, the report and the export say of the other objectives."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig

import finetune
from finetune.cli import run_command
from finetune.errors import InputError
from tests.objectives.oracles import OBJECTIVES, assert_has, pair_rows, with_objective
from tests.support.runs import LORA, flags, metrics
from tests.support.tiny import write_jsonl


@pytest.fixture
def settings_of(settings, brief_files, tiny_model):
    return lambda objective: with_objective(settings | brief_files, objective, tiny_model("qwen3"))


def printed(capsys, *arguments):
    capsys.readouterr()
    assert run_command(list(map(str, arguments))) == 0, capsys.readouterr().err
    return capsys.readouterr().out


def test_plan_shows_a_pair_and_warns_of_length(settings, capsys):
    rows = [{"prompt": f"Q{number}: ", "chosen": "a longer answer", "rejected": "no"} for number in range(6)]
    given = ["plan", "--model_name", settings["model_name"], "--objective", "dpo", "--show", 1, "--dataset"]
    shown = printed(capsys, *given, write_jsonl("long.jsonl", rows), "--run_validation", "false")
    assert "line 1, chosen: loss on [[this]] ---\n<s>Q0: [[a longer answer<|endoftext|>]]" in shown
    assert "line 1, rejected: loss on [[this]] ---\n<s>Q0: [[no<|endoftext|>]]" in shown
    assert "warning: Chosen answers have" in shown and "longer in 100% of the pairs" in shown
    planned = json.loads(printed(capsys, *given, write_jsonl("even.jsonl", pair_rows("train", 11)), "--json"))
    assert planned["preferences"]["chosen_longer"] < 0.9 and planned["execution"]["shared_prefix_saving"] > 0.3
    assert planned["examples"][0]["rejected_target"] != planned["examples"][0]["target"]


def test_plan_counts_the_teacher(settings_of, tiny_model, capsys):
    AutoConfig.for_model("llama", vocab_size=512, num_hidden_layers=2).save_pretrained("large")
    finetune.prepare(**settings_of("distill")).tokenizer.save_pretrained("large")
    given = ["plan", *flags(settings_of("distill") | {"teacher_model": "large"}), "--json"]
    dense, quantised = (
        json.loads(printed(capsys, *given, *more))["memory"]["parts"]["teacher"]
        for more in ([], ["--teacher_quantization", "4bit"])
    )
    weights = 2 * (4 * 4096**2 + 3 * 4096 * 11008)
    assert dense - quantised == pytest.approx(weights * (4 - 4.5 / 8), rel=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_evaluate_the_report_and_the_export(settings_of, objective, capsys):
    settings = (
        settings_of(objective) | LORA | {"max_train_step": 3, "max_new_tokens": 4, "batching_strategy": "packing"}
    )
    del settings["generation_samples"]
    settings["save_steps"] = 2
    results = finetune.main(**settings)
    assert "eval_perplexity" not in results and results["before"]["answer_length"] > 0 and len(results["answers"]) == 3
    assert "Answer tokens" in (page := Path("out/report.html").read_text()) and "Tuned model" in page

    evaluated = json.loads(printed(capsys, "evaluate", "--checkpoint", "out", "--json"))
    assert evaluated["answer_length"] == results["answer_length"]
    assert evaluated["base"]["answer_length"] == results["before"]["answer_length"]
    if objective != "distill":
        first, *_, last = ({key: line[key] for key in line if key != "step"} for line in metrics("out", "eval_loss"))
        assert_has(evaluated, last)
        assert_has(evaluated["base"], {key: first[key] for key in first if "accuracy" not in key})
        assert evaluated["difference"]["eval_reward_accuracy"]["samples"] == 3
        assert "Held-out reward accuracy" in page and "<b>Rejected</b>" in page
        assert "Reward accuracy" in printed(
            capsys, "evaluate", "--checkpoint", "out/checkpoint-2", "--compare", "false"
        )

    printed(capsys, "export", "--checkpoint", "out", "--output_dir", "merged")
    assert f"objective: {objective}" in Path("merged/README.md").read_text()
    as_trained = "--mixed_precision", "no"  # an export has no settings, and a CPU may have bf16
    answers = (
        printed(capsys, "generate", "--checkpoint", each, "--prompt", "Hi", "--max_new_tokens", 4, *as_trained)
        for each in ("out", "merged")
    )
    assert len(set(answers)) == 1


def test_the_dataloader_has_both_sides(settings_of):
    run = finetune.prepare(**settings_of("simpo"))
    batch, samples = next(iter(run.train_dataloader)), run.train_dataloader.dataset
    for row, [span] in enumerate(run.train_dataloader.schedule.step(0)):
        for side in ("", "rejected_"):
            own = batch[f"{side}attention_mask"][row].bool()
            assert batch[f"{side}labels"][row, own].tolist() == samples[span.sample][f"{side}labels"]


def test_a_vision_model_is_refused_before_its_weights_load(settings_of):
    AutoConfig.for_model("mllama").save_pretrained("sees")
    with pytest.raises(InputError, match="--objective dpo does not train on images"):
        finetune.prepare(**settings_of("dpo") | {"model_name": "sees"})


def test_a_setting_of_another_objective_is_said_to_have_no_effect(settings, capsys):
    finetune.prepare(**settings | {"beta": 0.2, "teacher_model": settings["model_name"]})
    said = capsys.readouterr().err
    assert "--beta has no effect without a preference" in said and "--teacher_model has no effect" in said
