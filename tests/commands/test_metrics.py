"""The task's own metric, and answers written beside their rows."""

import csv
import json
from pathlib import Path

import pytest

import finetune
from finetune.cli import run_command
from finetune.config.training_settings import EvaluationSettings
from finetune.errors import InputError
from finetune.grading.functions import Answered
from finetune.grading.labels import labels_among
from finetune.grading.metrics import Metrics
from tests.objectives.test_commands import printed
from tests.support.runs import metrics, stop_at
from tests.support.tiny import write_jsonl


def scores_of(metric, pairs, labels=()):
    answered = [Answered("line 1", {"prompt": "?", "answer": wanted}, said, []) for said, wanted in pairs]
    return Metrics(EvaluationSettings(metric=metric))(answered, labels, ()).summary()


@pytest.mark.parametrize(
    ("metric", "pairs", "wanted"),
    [
        ("accuracy,exact_match", [("Yes.", "yes"), ("no", "no"), ("no way", "no"), ("", "no")], [50, 25]),
        ("f1", [("the red cat", "a Red cat sat"), ("", "x")], [100 * 4 / 7 / 2]),
        ("number", [("so 1,000", "1000"), ("2", "3"), ("4", "none")], [50]),
        (
            "json",
            [('{"b":2, "a":1}', '{"a": 1, "b": 2}'), ('{"a": 1, "c": 0}', '{"a": 1}'), ("{", "{}"), ("[]", "[1]")],
            [75, 25, 75],
        ),
        # Of the n-grams of 1 and 2 characters, all of the answer's are right, and 2/3 and 1/2 of the reference's found.
        ("chrf", [("ab", "abc")], [100 * 5 * (7 / 12) / (4 + 7 / 12)]),
    ],
)
def test_the_built_in_ones(metric, pairs, wanted):
    assert list(scores_of(metric, pairs).values()) == pytest.approx(wanted)


@pytest.mark.parametrize(("reference", "is_misread"), [("1234,5", True), ("1,234.5", False)])
def test_a_reference_that_number_reads_only_in_part_gets_a_warning(caplog, reference, is_misread):
    scores_of("number", [("1", "1"), ("5", reference)])
    assert ("reads the answer '1234,5' as 5." in caplog.text) == bool(caplog.text) == is_misread


def test_classes():
    pairs = [("a", "a"), ("A", "a"), ("b", "a"), ("b", "b"), ("?", "b"), ("c", "b")]
    found = scores_of(None, pairs, ["a", "b", "c", "unseen"])
    assert found["accuracy"] == 50 and found["f1"] == pytest.approx((80 + 40 + 0) / 3)
    assert found["classes"]["a"] == pytest.approx({"precision": 100, "recall": 200 / 3, "f1": 80, "rows": 3})
    assert found["confusion"]["b"] == {"a": 0, "b": 1, "c": 1, "(other)": 1}
    assert labels_among(["b", "a", "B"] * 2) == ["a", "b"]
    assert labels_among(list("abcdef")) == labels_among(["a"] * 9) == labels_among(["a", "b " * 40] * 9) == []


def test_labels_are_scored_unasked(settings, capsys):
    rows = [{"prompt": f"{'Good' if n % 2 else 'Bad'} {n}:", "completion": "<b>" if n % 2 else "no"} for n in range(20)]
    files = {"dataset": write_jsonl("a.jsonl", rows[:16]), "eval_dataset": write_jsonl("b.jsonl", rows[16:])}
    results = finetune.main(**settings | files | {"num_epochs": 8, "lr": 1e-2})
    assert (results["before"]["accuracy"], results["accuracy"]) == (0, 100)
    assert results["confusion"]["no"] == {"<b>": 0, "no": 2, "(other)": 0}
    assert "<th>&lt;b&gt;</th><td>100.0</td>" in Path("out/report.html").read_text()
    shown = printed(capsys, "evaluate", "--checkpoint", "out")
    assert (
        "Accuracy           0.0     100.0" in shown and "answered:     1     2 other" in shown and "ROUGE" not in shown
    )
    assert "accuracy" not in finetune.main(**settings | files | {"generation_samples": 0, "output_dir": "quiet"})


def test_a_function_chooses_the_best_step_also_across_a_resume(settings):
    def second_best(predictions, references):
        return -abs(len(metrics("out")) - 2) if Path("out/metrics.jsonl").exists() else 0

    settings |= {"metric": [second_best, "chrf"], "best_metric": "second_best", "eval_steps": 1, "max_new_tokens": 2}
    stop_at(settings | {"keep_checkpoints": 1}, 4)
    results = finetune.main(**settings | {"keep_checkpoints": 1, "resume_from_checkpoint": "auto"})
    assert (results["steps"], results["final_step"], len(results["answers"])) == (6, 2, 3) and "chrf" in results
    assert [line["eval_score"] for line in metrics("out", "eval_loss")] == [-2, -1, 0, -1, -2, -3, -4]
    assert (
        results["eval_loss"]
        == metrics("out", "eval_loss")[2]["eval_loss"]
        > metrics("out", "eval_loss")[-1]["eval_loss"]
    )


def test_a_metric_in_a_file(settings, capsys):
    Path("mine.py").write_text(
        "def size(completions, answer, **_):\n    return list(map(len, answer))\ndef bad(**_): 1 / 0"
    )
    with pytest.raises(InputError, match=r"metric bad failed on .*mine.py, line 3(?s:.*)before the model is loaded"):
        finetune.prepare(**settings | {"metric": "mine.py:bad"})
    with pytest.raises(InputError, match="is no metric of this run"):
        finetune.prepare(**settings | {"best_metric": "size"})
    results = finetune.main(**settings | {"metric": "mine.py:size,f1", "max_new_tokens": 2, "max_train_step": 1})
    assert results["size"] == pytest.approx(sum(len(row["reference"]) for row in results["answers"]) / 3)
    assert run_command(["evaluate", "--checkpoint", "out", "--generation_samples", "all"]) == 0
    said = capsys.readouterr()
    assert "mine.py:size is left out" in said.err and "F1" in said.out and "3 answered" in said.out
    assert "\nsize " in printed(capsys, "evaluate", "--checkpoint", "out", "--metric", "mine.py:size")


def test_answers_are_written_beside_their_rows(tiny_model, capsys):
    rows = [
        ["Id", "Prompt", "Answer"],
        ["007", '=HYPERLINK("x")', "-5"],
        ["-1+2", "Zoë,\nagain", "@me"],
        ["3", "Hi", "+"],
        ["4", "one", "cell", "more"],
    ]
    with Path("in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    given = ["generate", "--checkpoint", tiny_model(), "--dataset", "in.csv", "--max_new_tokens", 3, "--skip_bad_rows"]
    answers = [json.loads(line)["answer"] for line in printed(capsys, *given).splitlines()]
    assert printed(capsys, *given, "--output", "out.jsonl") == printed(capsys, *given, "--output", "new/out.csv") == ""
    lines = [json.loads(line) for line in Path("out.jsonl").read_text(encoding="utf-8").split("\n")[:-1]]
    assert [list(line.values())[:4] for line in lines[:3]] == [
        [*row, own] for row, own in zip(rows[1:4], answers[:3], strict=True)
    ]
    with Path("new/out.csv").open(newline="", encoding="utf-8") as file:
        header, *written = csv.reader(file)
    assert header == list(lines[0]) == [*rows[0], "generated_answer", "skipped"] and written[3][4]
    assert [row[:3] for row in written] == [
        ["007", '\'=HYPERLINK("x")', "-5"],
        ["'-1+2", "Zoë,\nagain", "'@me"],
        ["3", "Hi", "'+"],
        ["", "", ""],
    ]
    for name in ("in.csv", "out.xlsx"):
        assert run_command([*map(str, given), "--output", name]) == 2
