"""What is advised for unknown columns is right, runs as printed, and does not depend on their order."""

import re
import shlex

import pytest

from finetune.data.formats.pairs import GLUED
from finetune.errors import InputError
from tests.data.decoding import report, texts

LUNCH = {"fname": "t0", "dialogue": "A: One?", "summary1": "Two.", "topic1": "x", "summary2": "Later.", "topic2": "y"}
LONG = "The parcel never came, and nobody answers"


def advice(load, rows):
    with pytest.raises(InputError) as refusal:
        load(rows)
    return str(refusal.value).partition("Its columns are")[2].partition(". ")[2]


@pytest.mark.parametrize(
    ("rows", "sample"),
    [
        ([LUNCH], "Summarize this dialog:\nA: One?\n---\nSummary:\nTwo."),
        ([{"question_id": "7", "problem": "1+1", "level": "easy", "solution": "2"}], "Problem: 1+1\nSolution:\n2"),
        ([{"input_text": "a", "target_text": "a longer one"}], "Input text: a\nTarget text:\na longer one"),
        ([{"text": "Fine", "label": 1, "label_text": "good"}], "Text: Fine\nLabel text:\ngood"),
        (
            [
                {"ref": f"A{n}", "Kunde's {Brief}": f"{LONG} {n}", "abteilung": "ab"[n % 2], "von": f"Ann{'e' * n}"}
                for n in range(6)
            ],
            f"Kunde s brief: {LONG} 0\nAbteilung:\na",
        ),
    ],
    ids=lambda value: "-".join(value[0]) if isinstance(value, list) else "",
)
def test_the_advised_flags_learn_the_right_thing(load, tokenizer, rows, sample):
    advised = advice(load, rows)
    assert advice(load, [dict(reversed(row.items())) for row in rows]) == advised
    words = shlex.split(re.search(r"--prompt_column.*?(?=; a template)", advised)[0])
    flags = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
    splits = load(rows, **flags)
    assert texts(splits.train, tokenizer)[0] == f"<s>{sample}<|endoftext|>" and not report(splits).noted


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"fr": "Salut", "en": "Hello"}, "Nothing shows which is the answer. Give either .* or "),
        ({"x": "one", "y": "two", "z": "six"}, "--prompt_column COLUMN --response_column COLUMN"),
        ({"url": "a.org", "story": LONG}, "--text_column story"),
        ({"id": 1, "turns": [{"role": "user", "content": "a"}]}, "--messages_column turns"),
        ({"role": "user", "content": "a", "chat": 1}, "Each row is a single message"),
    ],
)
def test_what_cannot_be_told_is_not_guessed(load, row, expected):
    assert re.search(expected, advice(load, [row, row]))


@pytest.mark.parametrize(
    ("row", "answer", "prompt"),
    [
        (LUNCH, "summary2", "Summarize this dialog:\nA: One?\n---\nSummary:\n"),
        (LUNCH, "topic1", "Dialogue: A: One?\nTopic:\n"),
        ({"question": "Why?", "context": "C", "gold": "So"}, "gold", "Context: C\nQuestion: Why?\nAnswer:\n"),
        ({"question": "Why? Say: ", "gold": "So"}, "gold", "Why? Say: "),
    ],
)
def test_naming_the_answer_does_not_glue_it_to_the_prompt(load, tokenizer, row, answer, prompt):
    assert texts(load([row], response_column=answer).train, tokenizer) == [f"<s>{prompt}{row[answer]}<|endoftext|>"]


def test_rows_that_are_glued_as_asked_are_counted(load):
    rows = [{"en": prompt, "fr": "Salut"} for prompt in ("Hello", "Hello\n", "Hello =")]
    assert report(load(rows, prompt_column="en", response_column="fr")).noted == {GLUED: ["line 1"]}


def test_a_column_that_never_changes_is_not_the_answer(load):
    rows = [{"ticket": f"{LONG} {n}", "team": "ab"[n % 2], "remarks": "checked"} for n in range(6)]
    assert "try --prompt_column ticket --response_column team" in advice(load, rows)


def test_labels_alone_are_not_a_text_to_learn(load):
    assert "Say what to learn" in advice(load, [{"ticket": "", "team": "ab"[n % 2]} for n in range(6)])
