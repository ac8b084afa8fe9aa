"""What rewards are given, how they fail, and what a run shows of them."""

import asyncio
import functools
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import finetune
from finetune.cli import run_command
from finetune.config.answer_settings import RewardSettings
from finetune.errors import InputError, TrainingError
from finetune.grading.functions import Answered
from finetune.grading.rewards import Rewards
from finetune.objectives.grpo import advantages
from tests.objectives.rollouts import varied
from tests.objectives.test_commands import printed
from tests.support.ranks import Job, run_cli
from tests.support.runs import flags, metrics
from tests.support.tiny import write_jsonl

SCHEMA = {"reward_schema": {"type": "object", "required": ["a"], "properties": {"a": {"type": "integer"}}}}


def reward_of(reward, text, answer=None, prompt="Hi", **settings):
    answered = Answered("line 1", {"prompt": prompt, "answer": answer}, text, list(range(len(text))))
    return Rewards(RewardSettings(reward=reward, **settings))([answered], ["answer"], None)[0].total


@pytest.mark.parametrize(
    ("reward", "text", "answer", "settings", "wanted"),
    [
        ("exact_match", " Oslo\n", "Oslo", {}, 1),
        ("exact_match", "oslo", "Oslo", {}, 0),
        ("exact_match", "0", 0, {}, 1),
        ("exact_match", "b", ["a", "b"], {}, 1),
        ("exact_match", "", None, {}, None),
        ("number", "3 of them make $1,200.50.", "so #### 1200.5", {}, 1),
        ("number", "It is 12, not 13", 12, {}, 0),
        ("number", "x = \u22124", -4, {}, 1),
        ("number", "pages 10-12", "12", {}, 1),
        ("number", "about 3/4", ".75", {}, 1),
        ("number", "1,2,3", 3, {}, 1),
        ("number", "123456789013", 123456789012, {}, 0),
        ("number", "9" * 5000, 9, {}, 0),
        ("number", "1/0", 1, {}, 0),
        ("number", "none", 0, {}, 0),
        ("number", "4", "four", {}, None),
        ("number", "-0.75", r"$\boxed{-\dfrac{3}{4}}$", {}, 1),
        ("number", "4", r"\frac{3}{4}", {}, 0),
        ("number", "2^2 is 4", r"4^\circ", {}, 1),
        *(("number", "2", formula, {}, None) for formula in (r"3\sqrt{2}", "x^2", r"2\pi", r"\frac{x}{2}")),
        ("exact_match", "1.50", 1.5, {}, 1),
        ("exact_match", "42", 42.0, {}, 1),
        ("exact_match", "1.50", "1.5", {}, 0),
        ("regex", "<a>one\ntwo</a>", None, {"reward_pattern": "^<a>.*</a>$"}, 1),
        ("regex", "Well: <a></a>", None, {"reward_pattern": "^<a>"}, 0),
        ("json", ' {"a": [1]} ', None, {}, 1),
        ("json", "12", None, {}, 0),
        ("json", "[NaN]", None, {}, 0),
        ("json", "[" * 100_000, None, {}, 0),
        ("json", '{"a": 1}', None, SCHEMA, 1),
        ("json", '{"a": "1"}', None, SCHEMA, 0),
        ("rouge", "the cat sat", "the cats sat down there", {}, 0.75),
        ("length", "x" * 10, None, {"reward_length": 10}, 1),
        ("length", "x" * 40, None, {"reward_length": 10}, 0.25),
        ("exact_match,length", "ab", "ab", {"reward_length": 2, "reward_weights": "2,-0.5"}, 1.5),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_built_in_ones(reward, text, answer, settings, wanted):
    for prompt in ("Hi", [{"role": "user", "content": "Hi"}]):
        assert reward_of(reward, text, answer, prompt, **settings) == pytest.approx(wanted)


def test_a_schema_is_kept_whole_and_fetches_nothing(tmp_path):
    Path("schema.json").write_text(json.dumps(SCHEMA["reward_schema"]))
    assert json.loads(RewardSettings(reward_schema="schema.json").reward_schema) == SCHEMA["reward_schema"]
    with pytest.raises(TrainingError, match="Unresolvable"):
        reward_of("json", "{}", reward_schema={"$ref": (tmp_path / "schema.json").as_uri()})


def test_a_completion_without_a_reward_is_left_out_of_its_group():
    assert advantages([1.0, None, 3.0]) == pytest.approx([-1 / (2**0.5 + 1e-4), 0, 1 / (2**0.5 + 1e-4)])
    assert advantages([0.1] * 3) == advantages([None, None, 2.0]) == [0, 0, 0]


def test_functions_written_for_trl(grpo):
    rewards = pytest.importorskip("trl.rewards")

    async def judged(completions, Solution, log_metric, log_extra, **_):
        await asyncio.sleep(0)
        log_metric("calls", 1)
        log_extra("solution", Solution)
        return np.array([len(each[0]["content"]) for each in completions])

    def meddling(prompts, scale, **_):
        for each in prompts:
            each.append("more")
        return torch.tensor([scale * len(each) for each in prompts])

    rows = [{"prompt": [{"role": "user", "content": f"Why {n}?"}], "Solution": [n], "question": "?"} for n in range(4)]
    functions = [rewards.think_format_reward, rewards.get_soft_overlong_punishment(6, 4), judged]
    functions += [
        functools.partial(meddling, scale=1.0),
        functools.partial(meddling, scale=2.0),
        lambda **_: [None] * len(_["prompts"]),
    ]
    given = {"dataset": rows, "run_validation": False, "chat_template": "plain", "max_train_step": 1}
    finetune.main(**grpo | given | {"reward": functions})
    [line], [best, *_] = metrics("out"), map(json.loads, Path("out/completions.jsonl").read_text().splitlines())
    assert [line[f"rewards/{name}"] for name in ("think_format_reward", "meddling", "meddling_5")] == [0, 2, 4]
    assert line["reward"] == pytest.approx(sum(value for key, value in line.items() if key.startswith("rewards/")))
    assert line["logged/calls"] == 1 and best["prompt"].count(f"Why {best['extra/solution'][0]}?") == 1


TALK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
FILES = {
    "alone": ("Prompt,testCases\nWhy?,[1]\n", {}, "Why?", {"testCases": "[1]"}),
    "supervised": ("question,response\nWhy?,So.\n", {}, "Question: Why?\nAnswer:\n", {"answer": "So."}),
    "solution": ("prompt,solution,label\nWhy?,So.,0\n", {}, "Why?", {"answer": "So.", "label": "0"}),
    "attempt": ("prompt,response,ground_truth\nWhy?,No.,So.\n", {}, "Why?", {"answer": "So.", "response": "No."}),
    "several": ({"prompt": "Why?", "answers": ["a", "b"]}, {}, "Why?", {"answer": ["a", "b"]}),
    "named": (
        "p,gold,answer\nWhy?,So.,no\n",
        {"prompt_column": "p", "response_column": "gold"},
        "Why?",
        {"answer": "So."},
    ),
    "template": ("a,b\n1,2\n", {"prompt_template": "{a}+{b}="}, "1+2=", {"a": "1", "b": "2"}),
    "as_chat": ("prompt\nWhy?\n", {"chat_template": "plain"}, "Why?", {}),
    "messages": ({"messages": [*TALK, {"role": "assistant", "content": "So."}]}, {}, TALK, {"answer": "So."}),
    "prepared": ({"prompt": TALK, "question": "Why?", "answer": 7}, {}, TALK, {"answer": 7, "question": "Why?"}),
    "pairs": ({"prompt": "Why?", "chosen": "a", "rejected": {"b": [1.5]}}, {}, "Why?", {"rejected": {"b": [1.5]}}),
}


@pytest.mark.parametrize("kind", FILES)
def test_what_a_reward_is_given(grpo, kind):
    content, options, prompt, columns = FILES[kind]
    file, calls = "rows.csv" if isinstance(content, str) else "rows.jsonl", []
    Path(file).write_text(content if isinstance(content, str) else json.dumps(content))

    def noting(**given):
        calls.append({name: values[0] for name, values in given.items() if isinstance(values, list)})
        return [0] * len(given["prompts"])

    options |= {"chat_template": "plain"} if prompt == TALK else {}
    run = finetune.prepare(
        **grpo | options | {"dataset": file, "reward": noting, "run_validation": False, "num_epochs": 1}
    )
    run.train()
    last, [shown, *_] = calls[-1], map(json.loads, Path("out/completions.jsonl").read_text().splitlines())
    assert last["prompts"] == prompt and {name: last[name] for name in columns} == columns
    text = run.tokenizer.decode(last["completion_ids"], skip_special_tokens=True)
    assert last["completions"] == ([{"role": "assistant", "content": text}] if prompt == TALK else text)
    assert "So." not in shown["prompt"] and (shown["prompt"] == prompt) == ("chat_template" not in options)


def test_rows_that_do_not_fit_or_ask(grpo, capsys):
    settings = grpo | {"reward": "length", "reward_length": 3, "run_validation": False, "context_length": 40}
    run = finetune.prepare(**settings | {"dataset": [{"prompt": "long " * 100 + "end?"}, {"prompt": " "}]})
    [sample] = map(run.train_dataloader.dataset.__getitem__, range(len(run.train_dataloader.dataset)))
    assert 30 <= len(sample["input_ids"]) - 1 <= 40 - 6 and "end?" in run.tokenizer.decode(sample["input_ids"])
    assert re.search("1 skipped, 1 shortened", capsys.readouterr().err)
    begun = [{"prompt": [*TALK, {"role": "assistant", "content": "Because"}]}]
    for rows, message in ((begun, "ends with the assistant's turn"), ([{"text": "a"}], "Name it with --prompt_column")):
        with pytest.raises(InputError, match=message):
            finetune.prepare(**settings | {"dataset": rows, "chat_template": "plain"})


def test_it_says_what_the_model_does_not_see_and_rewards_learn_the_epoch(grpo, capsys):
    epochs, row = [], {"prompt": "Translate", "input": "hello", "solution": "hallo"}

    def noting(prompts, trainer_state):
        epochs.append(trainer_state.epoch)
        return [0] * len(prompts)

    given = {"reward": noting, "run_validation": False, "num_epochs": 2, "batch_size_training": 1}
    finetune.main(**grpo | given | {"dataset": [row, row | {"prompt": "Again"}]})
    said = " ".join(capsys.readouterr().err.split())
    assert "get solution as the answer" in said and "the model does not: 'input'" in said
    assert epochs[-4:] == [0, 0.5, 1, 1.5]
    with pytest.raises(InputError, match="does not train on images"):
        finetune.prepare(**grpo | given | {"dataset": [row | {"image": "a.png"}], "output_dir": "other"})


def test_a_changed_answer_is_other_data(grpo):
    settings = grpo | {"reward": "exact_match", "run_validation": False, "num_epochs": 1}
    finetune.main(**settings | {"dataset": [{"prompt": "Why?", "answer": "a"}]})
    with pytest.raises(InputError, match="the training samples differ"):
        finetune.prepare(
            **settings | {"dataset": [{"prompt": "Why?", "answer": "b"}], "resume_from_checkpoint": "auto"}
        )


FAULTY = """
def checked(Number, trainer_state, **_):
    rewards = [float(at % 2) for at in range(len(Number))]
    if trainer_state.global_step > 0 and 7 in Number:
        {}
    return rewards
"""
FAULTS = {
    "raises": ("1 / 0", r"line 8, for the completion .*faulty.py, line 5: ZeroDivisionError"),
    "nan": ("rewards[Number.index(7)] = float('nan')", r"line 8, for the completion .* It returned nan"),
    "text": ("rewards[Number.index(7)] = 'good'", r"line 8, for the completion .* It returned 'good'"),
    "short": ("rewards.pop()", r"line \d+ and 10 more. It returned a list of 43 for 44 completions"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_names_the_function_and_the_row_and_loses_nothing(grpo, fault):
    Path("faulty.py").write_text(FAULTY.format(FAULTS[fault][0]))
    settings = grpo | {"reward": "faulty.py:checked", "batch_size_training": 11}
    with pytest.raises(
        TrainingError, match=f"Step 2: The reward checked failed on .*dataset.jsonl, {FAULTS[fault][1]}"
    ):
        finetune.main(**settings)
    Path("faulty.py").write_text(FAULTY.format("pass"))
    first = metrics("out")
    assert finetune.main(**settings | {"resume_from_checkpoint": "auto"})["steps"] == 2
    assert metrics("out")[:1] == first


def test_a_fault_on_one_rank_ends_all_with_one_message(grpo, tmp_path):
    Path("faulty.py").write_text(FAULTY.format("1 / 0"))
    given = grpo | {"reward": f"{tmp_path}/faulty.py:checked", "batch_size_training": 6, "output_dir": tmp_path / "out"}
    job = Job(2, run_cli, *flags(given))
    assert job.exit_codes() == [1, 1] and job.stderr.count("The reward checked failed") == 1


def test_plan_tries_the_reward_and_counts_the_cache_without_weights(grpo, tokenizer, capsys):
    AutoConfig.for_model("llama", vocab_size=512, num_hidden_layers=8, num_key_value_heads=8).save_pretrained("large")
    tokenizer.save_pretrained("large")
    rows = write_jsonl("rows.jsonl", [{"prompt": f"{n} + 1 =", "answer": n + 1} for n in range(9)])
    given = ["plan", "--model_name", "large", "--objective", "grpo", "--dataset", rows, "--use_peft", "--reward"]
    shown = printed(capsys, *given, "number", "--show", 1)
    assert "number gives 0, 0, 0 to 'I do not know.', and 1, 1, 1 to their own answers" in shown
    assert "4 prompts, with 8 completions of each" in shown and "the prompt ---\n<s>0 + 1 =\n" in shown

    def planned(*more):
        return json.loads(printed(capsys, *given, "number", "--json", "--max_new_tokens", 2000, *more))

    roomy, tight = (planned("--device_memory", size) for size in ("80GB", "6GB"))
    tokens, of_a_token = roomy["execution"]["cached_tokens"], 8 * 2 * 8 * 128 * 2
    assert tokens == pytest.approx(4 * 8 * 2000, rel=0.01)
    assert roomy["memory"]["parts"]["generation cache"] == pytest.approx(1.3 * tokens * of_a_token, rel=0.3)
    assert tight["memory"]["fits"] and tight["execution"]["cached_tokens"] < tokens
    assert "reference" not in roomy["memory"]["parts"]
    with_beta = planned("--device_memory", "80GB", "--beta", 0.1)
    assert with_beta["memory"]["parts"]["reference"] == 4 * with_beta["execution"]["trained_parameters"]

    Path("bad.py").write_text("def reward(completions, **_):\n    return [float(each) for each in completions]")
    assert run_command([*given, "bad.py"]) == 2
    assert re.search(r"rows.jsonl, line 1, .*bad.py, line 2: ValueError", capsys.readouterr().err)


def test_it_warns_when_nothing_can_be_learned(grpo, tiny_model, capsys):
    finetune.main(**grpo)
    assert "In the last steps" not in (said := capsys.readouterr().err) and "twentyfold" not in said
    finetune.main(**grpo | {"model_name": tiny_model(), "reward": "json", "output_dir": "flat"})
    said = capsys.readouterr().err
    assert said.count("give partial credit") == said.count("cut off at --max_new_tokens 6. Raise that") == 1


def test_it_learns_and_shows_what(grpo, capsys):
    Path("mine.py").write_text("def low(completion_ids, **_):\n    return [-ids[0] / 512 for ids in completion_ids]")
    rewards = {"reward": "mine.py:low,length", "reward_length": 3, "reward_weights": "1,0.1"}
    settings = grpo | rewards | {"num_epochs": 5, "lr": 1e-2, "logging_steps": 4, "num_generations": 8}
    del settings["generation_samples"]
    summary = printed(capsys, *flags(settings))
    final = json.loads(Path("out/eval_metrics.json").read_text())
    assert final["eval_reward"] > final["before"]["eval_reward"] + 0.1 and "eval loss" not in summary
    assert f"reward      {final['before']['eval_reward']:.3f} -> {final['eval_reward']:.3f}" in summary
    shown = [json.loads(line) for line in Path("out/completions.jsonl").read_text().splitlines()]
    assert [line["step"] for line in shown] == [step for step in (1, 4, 8, 12, 15) for _ in range(4)]
    assert shown[0]["reward"] > metrics("out")[0]["reward"] > shown[3]["reward"] and shown[3]["kind"] == "worst"
    page = Path("out/report.html").read_text()
    assert all(part in page for part in ("Reward: low", "Held-out reward", "Tokens in a completion", "among the worst"))

    assert run_command(["evaluate", "--checkpoint", "out"]) == 2
    assert "runs only when you name it. Add --reward mine.py:low,length" in capsys.readouterr().err
    evaluate = ["evaluate", "--checkpoint", "out", "--reward", rewards["reward"]]
    evaluated = json.loads(printed(capsys, *evaluate, "--json"))
    for found, wanted in ((evaluated, final), (evaluated["base"], final["before"])):
        assert all(math.isclose(found[key], wanted[key]) for key in wanted if key != "before")
    assert evaluated["difference"]["eval_reward"]["samples"] == 3
    assert re.search(r"^Reward .*\n(.*\n)*low ", printed(capsys, *evaluate, "--temperature", 1), re.MULTILINE)
    assert printed(capsys, "generate", "--checkpoint", "out", "--prompt", "Hi").endswith("\n")
    printed(capsys, "export", "--checkpoint", "out", "--output_dir", "merged")
    assert "objective: grpo" in Path("merged/README.md").read_text()


def test_a_run_with_a_function_from_python_says_how_to_evaluate_it(grpo, capsys):
    finetune.main(**grpo | {"reward": varied, "max_train_step": 1})
    assert run_command(["evaluate", "--checkpoint", "out"]) == 2
    assert "<varied> was given in Python" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "read_as"),
    [
        *[("1234,5", "5"), ("1.234,5", "5"), ("12\xa0000", "0"), ("1'200", "200"), ("(12)", "12"), ("12-", "12")],
        *[(plain, None) for plain in ("1,234.5", "\u221212", "12.", "3/4", "pages 3,4", 1e-7)],
    ],
)
def test_an_answer_in_another_spelling_gets_a_warning(tiny_model, capsys, answer, read_as):
    rows = [{"prompt": f"How many in box {n}?", "answer": each} for n, each in enumerate([1, 2, 3, answer])]
    given = {"model_name": tiny_model(), "objective": "grpo", "reward": "number", "run_validation": False}
    assert run_command(["plan", *flags(given), "--dataset", write_jsonl("rows.jsonl", rows)]) == 0
    found = re.findall(r"line (\d): the reward number reads the answer .* as (\d+)\.", capsys.readouterr().err)
    assert found == ([("4", read_as)] if read_as else [])
