import copy
import json
from pathlib import Path

import pytest

from finetune.config.load import load_settings
from finetune.data.encoding import Encoder
from finetune.data.formats import SUMMARY_FORMAT
from finetune.data.preparation import build_loaders, load_splits
from finetune.errors import InputError
from finetune.tracking.console import start_logging
from tests.support.oracle import encode_file
from tests.support.tiny import demo_rows, write_jsonl


@pytest.fixture
def load(tokenizer):
    start_logging()

    def load(dataset, tokenizer=tokenizer, **settings):
        dataset = write_jsonl("rows.jsonl", dataset) if isinstance(dataset, list) else dataset
        checked = load_settings({"model_name": "m", "dataset": dataset, **settings})
        return load_splits(checked, Encoder(tokenizer, SUMMARY_FORMAT))

    return load


def test_samples_follow_the_recipe_with_loss_on_the_summary_only(load, tokenizer, data_files):
    samples = load(data_files["dataset"], run_validation=False).train
    for sample, (tokens, prompt) in zip(samples, encode_file(data_files["dataset"], tokenizer), strict=True):
        assert sample["input_ids"] == tokens
        assert sample["labels"] == [-100] * prompt + tokens[prompt:]


def test_a_tokenizer_without_bos_gets_none(load, tokenizer):
    without = copy.deepcopy(tokenizer)
    without.bos_token = None
    [sample] = load([{"dialogue": "a", "summary": "b"}], tokenizer=without).train
    assert tokenizer.decode(sample["input_ids"]) == "Summarize this dialog:\na\n---\nSummary:\nb<|endoftext|>"


def test_users_text_stays_text(load, tokenizer, capsys):
    text = "{dialogue} %s {{ x }} <|endoftext|> <s>"
    prompt, answer = load([{"dialogue": text, "summary": text}]).train.prompt_and_answer(0)
    assert tokenizer.decode(answer[:-1]) == text and text in tokenizer.decode(prompt)
    assert not set(tokenizer.all_special_ids) & {*prompt[1:], *answer[:-1]}
    assert "1 row with a special token spelled out" in capsys.readouterr().err


def test_blank_rows_are_skipped_and_reported(load, capsys):
    rows = [{"dialogue": "a", "summary": None}, {"dialogue": "a", "summary": "b"}, {"dialogue": " ", "summary": "b"}]
    assert len(load([*rows, {"dialogue": "a"}]).train) == 1
    log = capsys.readouterr().err
    assert "rows.jsonl: 2 rows skipped, no summary (line 1, line 4)" in log
    assert "1 row skipped, no dialogue (line 3)" in log


def test_a_long_prompt_is_shortened_and_keeps_its_cue_and_answer(load, tokenizer, capsys):
    rows = [{"dialogue": "Ann: and then " * 100, "summary": "Ann talks."}, {"dialogue": "a", "summary": "long " * 60}]
    [sample] = load(rows, context_length=48).train
    text = tokenizer.decode(sample["input_ids"])
    assert 46 <= len(sample["input_ids"]) <= 48
    assert text.startswith("<s>Summarize this dialog:\nAnn: and then")
    assert text.endswith("\n---\nSummary:\nAnn talks.<|endoftext|>")
    log = capsys.readouterr().err
    assert "shortened to fit --context_length (line 1)" in log
    assert "no room for a prompt in --context_length (line 2)" in log


def test_the_hold_out_is_small_seeded_and_apart(load):
    rows = demo_rows("train")[:100]
    splits = load(rows)
    assert (len(splits.train), len(splits.evaluation)) == (95, 5)
    assert len({tuple(sample["input_ids"]) for sample in [*splits.train, *splits.evaluation]}) == 100
    assert splits.describe() == load(rows).describe() != load(rows, seed=1).describe()
    unvalidated = load(rows, run_validation=False)
    assert (len(unvalidated.train), unvalidated.evaluation) == (100, None)


def test_the_demo_set_has_its_own_validation_split(load):
    splits = load("demo_dataset")
    assert (len(splits.train), len(splits.evaluation)) == (132, 20)
    assert not {row["dialogue"] for row in demo_rows("train")} & {row["dialogue"] for row in demo_rows("validation")}


def test_samsum_goes_through_the_real_datasets_library(load, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("samsum").mkdir()
    Path("samsum/train.csv").write_text(
        'id,dialogue,summary\n1,"A: hi\nB: hi",They meet.\n2,,Nothing.\n3,A: bye,A goes.\n'
    )
    Path("samsum/test.csv").write_text("id,dialogue,summary\n4,A: so,A speaks.\n")
    splits = load("samsum_dataset", samsum_dataset={"data_path": "samsum", "test_split": "test"})
    assert (len(splits.train), len(splits.evaluation)) == (2, 1)
    assert splits.reports[0].skipped == {"no dialogue": ["row 2"]}
    with pytest.raises(InputError, match="Cannot load split validation"):
        load("samsum_dataset", data_path="samsum")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no rows"),
        ([{"text": "a", "Summary": "b"}], "no column dialogue. Its columns are: 'text', 'summary'"),
        ([{"dialogue": "", "summary": "b"}], "no usable row: no dialogue"),
        ([{"dialogue": ["a"], "summary": "b"}], "line 1: dialogue is a list"),
        ([{"dialogue": "a", "summary": json.loads('"\\ud83d"')}], "line 1: summary holds half of a character"),
    ],
)
def test_unusable_data_is_explained(load, rows, message):
    with pytest.raises(InputError, match=message):
        load(rows)


def test_drop_last_says_what_it_drops_and_refuses_to_drop_everything(load, capsys):
    splits = load(demo_rows("train")[:5], run_validation=False)
    given = {"model_name": "m", "drop_last": True}
    build_loaders(splits, load_settings(given | {"batching_strategy": "padding"}), 4, 0, 0, 1)
    assert "--drop_last leaves out" in capsys.readouterr().err
    with pytest.raises(InputError, match="--drop_last leaves no training data"):
        build_loaders(splits, load_settings(given), 4, 0, 0, 1)
