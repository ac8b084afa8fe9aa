import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from rouge_score import rouge_scorer
from transformers import AutoModelForCausalLM

import finetune
from finetune.cli import run_command
from finetune.config.training_settings import EvaluationSettings
from finetune.evaluation.metrics import Scores, differences
from finetune.generation import generator
from finetune.grading.functions import Answered
from finetune.grading.metrics import Metrics
from finetune.tracking import progress
from tests.support.oracle import encode_file
from tests.support.ranks import Job, run_cli
from tests.support.runs import LORA, METHODS, metrics, train_each
from tests.support.tiny import demo_rows, write_jsonl


def evaluate(capsys, checkpoint, *arguments):
    capsys.readouterr()
    assert run_command(["evaluate", "--checkpoint", str(checkpoint), "--json", *arguments]) == 0, (
        capsys.readouterr().err
    )
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("method", METHODS)
def test_it_agrees_with_training_and_with_plain_generation(settings, tokenizer, method, capsys):
    settings |= METHODS[method] | {"lr": 1e-2}
    trained = finetune.main(**settings)
    results = evaluate(capsys, "out", "--generation_samples", "2", "--max_new_tokens", "8")
    assert results["eval_loss"] == pytest.approx(trained["eval_loss"], abs=1e-5)
    assert results["base"]["eval_loss"] == pytest.approx(trained["before"]["eval_loss"], abs=1e-5)
    change = results["difference"]["eval_loss"]
    assert change["low"] < change["value"] == pytest.approx(results["eval_loss"] - results["base"]["eval_loss"])
    assert change["value"] < change["high"] < 0

    base = AutoModelForCausalLM.from_pretrained(settings["model_name"])
    own = AutoModelForCausalLM.from_pretrained(settings["model_name"] if method == "lora" else "out")
    models = {"before": base, "after": PeftModel.from_pretrained(own, "out") if method == "lora" else own}
    rows = [json.loads(line) for line in Path(results["predictions"]).read_text().splitlines()]
    assert [row["reference"] for row in rows] == [row["summary"] for row in demo_rows("validation")[:3]]
    assert "after" not in rows[2]
    for row, (tokens, length) in zip(rows[:2], encode_file(settings["eval_dataset"], tokenizer), strict=False):
        for key, model in models.items():
            answer = model.generate(torch.tensor([tokens[:length]]), max_new_tokens=8, do_sample=False)[0, length:]
            assert row[key] == tokenizer.decode(answer, skip_special_tokens=True).strip()
            loss = model(torch.tensor([tokens]), labels=torch.tensor([[-100] * length + tokens[length:]])).loss
            assert row[f"loss_{key}"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize("seconds", [0, 30], ids=["quick", "slow"])
def test_slow_work_says_how_far_it_is(settings, seconds, monkeypatch, capsys):
    monkeypatch.setattr(progress, "monotonic", itertools.count(0, seconds).__next__)
    monkeypatch.setattr(generator, "_USUAL_ROOM", generator.Room(2, 8192))
    rows = write_jsonl("rows.jsonl", [{"prompt": f"Number {number}?", "completion": "Yes"} for number in range(40)])
    finetune.main(**settings | {"dataset": rows, "eval_dataset": rows, "val_batch_size": 2, "max_train_step": 1})
    short = ["--checkpoint", "out", "--max_new_tokens", "1"]
    assert run_command(["evaluate", *short, "--generation_samples", "3"]) == 0
    assert run_command(["generate", *short, "--dataset", write_jsonl("asked.jsonl", [{"prompt": "Hi"}] * 67)]) == 0
    said = capsys.readouterr().err
    lines = ["16/20 batches evaluated", "32/40 samples scored", "2/3 prompts answered", "66/67 prompts answered"]
    assert [f"{line} in 0:" in said for line in lines] == [bool(seconds)] * 4


@pytest.mark.long
def test_a_checkpoint_of_another_layout_in_one_process_and_on_two(settings, capsys):
    runs = [settings | {"pipeline_parallel": 2, "output_dir": "stages"}, settings | LORA | {"enable_fsdp": True}]
    Job(2, train_each, *runs).results()
    for folder, step in (("stages", 3), ("out", 2)):
        [expected] = [line["eval_loss"] for line in metrics(folder, "eval_loss") if line["step"] == step]
        assert evaluate(capsys, f"{folder}/checkpoint-{step}")["eval_loss"] == pytest.approx(expected, abs=1e-5)
    job = Job(2, run_cli, "evaluate", "--checkpoint", "out/checkpoint-2", "--enable_fsdp", "--json")
    assert job.exit_codes() == [0, 0], job.stderr
    assert json.loads(job.stdout)["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_the_hold_out_is_found_again_and_other_data_gets_the_runs_template(settings, capsys):
    rows = [{"en": row["summary"], "name": row["summary"].split()[0]} for row in demo_rows("train")[:40]]
    flags = {"prompt_template": "Who? {en}\n", "response_column": "name", "eval_dataset": None, "max_train_step": 1}
    trained = finetune.main(**settings | flags | {"dataset": write_jsonl("rows.jsonl", rows)})
    results = evaluate(capsys, "out")
    assert (results["samples"], results["eval_loss"]) == (2, pytest.approx(trained["eval_loss"], abs=1e-5))
    assert evaluate(capsys, "out", "--seed", "1")["eval_loss"] == results["eval_loss"]  # it is for sampling
    assert run_command(["evaluate", "--checkpoint", "out", "--holdout_size", "5"]) == 2
    assert "cannot be told from those that it trained on" in capsys.readouterr().err
    assert run_command(["export", "--checkpoint", "out", "--output_dir", "merged"]) == 0
    exported = evaluate(capsys, "merged", "--dataset", "rows.jsonl", "--response_column", "name")
    assert json.loads(Path(exported["predictions"]).read_text().splitlines()[0])["prompt"].startswith("Who? ")
    results = evaluate(capsys, "out", "--dataset", write_jsonl("other.jsonl", rows[:3]), "--compare", "false")
    assert results["samples"] == 3 and "base" not in results
    assert json.loads(Path(results["predictions"]).read_text().splitlines()[0])["prompt"] == f"Who? {rows[0]['en']}\n"


def test_a_concat_run_keeps_its_long_samples_and_a_users_file_stays(settings, capsys):
    finetune.main(
        **settings
        | {"batching_strategy": "packing", "packing_style": "concat", "context_length": 24, "max_train_step": 1}
    )
    Path("mine").mkdir()
    Path("mine/evaluation.json").write_text("mine")
    assert evaluate(capsys, "out", "--output_dir", "mine")["samples"] == 3
    assert Path("mine/evaluation.json").read_text() == "mine"


def test_a_run_with_relative_paths_opens_from_elsewhere(settings, capsys, monkeypatch):
    near = {
        "model_name": shutil.copytree(settings["model_name"], "m"),
        "eval_dataset": shutil.copy(settings["eval_dataset"], "e.jsonl"),
    }
    finetune.main(**settings | near | {"max_train_step": 1})
    monkeypatch.chdir("out")
    assert "base" in evaluate(capsys, "checkpoint-1")


def test_the_grammar_recipes_relative_files_are_found_from_elsewhere(settings, capsys, monkeypatch):
    Path("pairs.csv").write_text("input,target\nshe go,she goes\nit are,it is\n")
    recipe = {"train_split": "pairs.csv", "test_split": "pairs.csv"}
    del settings["eval_dataset"]
    trained = finetune.main(**settings | {"dataset": "grammar_dataset", "grammar_dataset": recipe})
    monkeypatch.chdir("out")
    assert evaluate(capsys, ".")["eval_loss"] == pytest.approx(trained["eval_loss"], abs=1e-5)


def test_a_checkpoint_does_not_take_the_tokenizer_of_another_run_beside_it(settings, capsys):
    trained = finetune.main(**settings | {"num_epochs": 1})
    finetune.main(**settings | {"max_train_step": 1, "add_tokens": ["Summary"], "output_dir": "other"})
    shutil.move("out/checkpoint-3", "other")
    assert evaluate(capsys, "other/checkpoint-3")["eval_loss"] == pytest.approx(trained["eval_loss"], abs=1e-5)


def test_a_plain_model_needs_data_and_has_no_base(settings, capsys):
    assert run_command(["evaluate", "--checkpoint", settings["model_name"]]) == 2
    assert "Give it as --dataset" in capsys.readouterr().err
    results = evaluate(capsys, settings["model_name"], "--dataset", settings["eval_dataset"], "--mixed_precision", "no")
    assert results["eval_loss"] == pytest.approx(finetune.prepare(**settings).evaluate()["eval_loss"], abs=1e-5)
    assert "base" not in results and results["predictions"].startswith("runs/")


def test_a_whole_model_is_scored_without_its_base_and_an_adapter_is_not(settings, capsys):
    settings |= {"model_name": shutil.copytree(settings["model_name"], "base"), "max_train_step": 1}
    train_each(settings, settings | LORA | {"output_dir": "adapter"})
    shutil.move("base", "moved")
    assert run_command(["evaluate", "--checkpoint", "out"]) == 0
    shown = capsys.readouterr()
    assert "The base model is not compared" in shown.err and "Perplexity" in shown.out
    assert run_command(["evaluate", "--checkpoint", "adapter"]) == 2
    assert run_command(["evaluate", "--checkpoint", "adapter", "--model_name", "moved"]) == 0
    assert "change (95% interval)" in capsys.readouterr().out


def test_a_stored_run_cannot_choose_code_to_run(settings, capsys):
    Path("mine.py").write_text("open('ran', 'w')\nget_custom_dataset = lambda *_: [{'text': 'Some words'}]")
    finetune.main(**settings | {"dataset": "custom_dataset", "file": "mine.py", "eval_dataset": None})
    Path("ran").unlink()
    assert run_command(["evaluate", "--checkpoint", "out"]) == 2
    assert "--custom_dataset.file" in capsys.readouterr().err and not Path("ran").exists()
    assert evaluate(capsys, "out", "--custom_dataset.file", "mine.py")["samples"] == 1


def answer_scores(answers, references):
    answered = [Answered("", {"answer": right}, said, []) for said, right in zip(answers, references, strict=True)]
    found = Metrics(EvaluationSettings())(answered, (), ("rouge", "exact_match"))
    return {name: np.array(scores) for name, scores in found.each.items()}


def test_scores_of_answers():
    scores = answer_scores(["the cats ran", "same"], ["a cat runs home", "same"])
    expected = rouge_scorer.RougeScorer(["rougeL"], use_stemmer=True).score("a cat runs home", "the cats ran")
    assert scores["rougeL"].tolist() == [pytest.approx(100 * expected["rougeL"].fmeasure), 100]
    assert scores["exact_match"].tolist() == [0, 100]


def test_the_interval_is_that_of_paired_samples():
    rng, ones = np.random.default_rng(0), np.ones(400)
    base, change = rng.normal(50, 10, 400), rng.normal(-1, 2, 400)
    found = differences(Scores(base + change, ones), Scores(base, ones), seed=1)["eval_loss"]
    margin = 1.96 * change.std() / 20
    assert [found["low"], found["high"]] == pytest.approx([change.mean() - margin, change.mean() + margin], abs=0.02)


def test_a_few_samples_get_no_interval(settings, capsys):
    finetune.main(**settings | {"max_train_step": 1})
    for data, said in [(settings["eval_dataset"], "too few samples"), (settings["dataset"], r"\(-[\d.]+ to [-+]")]:
        assert run_command(["evaluate", "--checkpoint", "out", "--dataset", data]) == 0
        assert re.search(f"Loss .*{said}", capsys.readouterr().out)


def test_a_loss_that_is_not_finite_is_blamed_on_its_own_row(settings, tokenizer, capsys):
    model = AutoModelForCausalLM.from_pretrained(settings["model_name"], tie_word_embeddings=False)
    model.lm_head.weight = torch.nn.Parameter(model.model.embed_tokens.weight.detach().clone())
    model.model.embed_tokens.weight.data[99] = torch.nan
    model.save_pretrained("damaged")
    tokenizer.save_pretrained("damaged")
    rows = [{"input_ids": list(range(first, first + 20))} for first in (10, 30, 50, 70, 99, 130)]
    write_jsonl(Path("rows.jsonl"), rows)
    given = ["--checkpoint", "damaged", "--eval_dataset", "rows.jsonl", "--mixed_precision", "no"]
    assert run_command(["evaluate", *given]) == 1
    assert re.search(r"The loss of .*(row|line) 5\b", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("reference", "answer", "rouge1"),
    [
        ("Привет, как дела?", "привет как жизнь", 200 / 3),
        ("今天天气很好。", "今天很好", 80),
        ("مرحبا بالعالم", "مرحبا يا", 50),
        ("नमस्ते दुनिया", "नमस्ते दोस्त", 50),
        ("Running 東京", "runs 東", 80),
    ],
)
def test_rouge_counts_words_in_any_script(reference, answer, rouge1):
    assert answer_scores([answer, reference], [reference] * 2)["rouge1"].tolist() == pytest.approx([rouge1, 100])


def test_english_rouge_is_the_librarys():
    rows = [
        *demo_rows("train"),
        {"dialogue": "Zoë's naïve fiancé 🙂 pays £5", "summary": "Zoe is naive; fiancés pay 5"},
    ]
    scorer = rouge_scorer.RougeScorer(["rouge2", "rougeL"], use_stemmer=True)
    ours = answer_scores([row["dialogue"] for row in rows], [row["summary"] for row in rows])
    for kind in ("rouge2", "rougeL"):
        assert ours[kind].tolist() == [
            100 * scorer.score(row["summary"], row["dialogue"])[kind].fmeasure for row in rows
        ]
