"""Folders, globs, the Hub, Python objects, the cookbook's recipes, hold-outs and mixes."""

import json
from collections import Counter
from pathlib import Path

import datasets
import pandas
import pytest

from finetune.errors import InputError
from tests.data.decoding import report, targets, texts
from tests.support.tiny import demo_rows, write_jsonl

END = "<|endoftext|>"


def rows(*answers):
    return [{"prompt": f"Say {answer}", "completion": str(answer)} for answer in answers]


@pytest.fixture
def answers(tokenizer):
    return lambda samples: [target.removesuffix(END) for target in targets(samples or (), tokenizer)]


def test_python_objects_give_the_samples_of_the_file(load):
    data = [*rows("NA", 4), {"prompt": "a", "completion": None}]
    frame, dataset = pandas.DataFrame(data), datasets.Dataset.from_list(data)
    objects = [data, tuple(data), iter(data), frame, frame.astype("string"), frame.to_dict("list"), dataset]
    for source in [*objects, dataset.with_format("numpy"), dataset.to_iterable_dataset(), [dataset]]:
        splits = load(source, in_memory=True)
        assert splits.train.fingerprint() == load(data).train.fingerprint()
        assert report(splits).skipped == {"no completion": ["row 3"]}


def test_a_folder_is_split_by_its_files_names(load, answers, capsys):
    Path("set/dev").mkdir(parents=True)
    for name, answer in {"train-1": "a", "more": "b", "dev/x": "c", "my_test": "d", ".hidden": "e"}.items():
        write_jsonl(f"set/{name}.jsonl", [*rows(answer), {"prompt": "blank"}])
    Path("set/README.md").write_text("About")
    Path("set/notes.txt").write_text("Notes")
    splits = load("set", run_validation=True)
    assert (answers(splits.train), answers(splits.evaluation)) == (["b", "a"], ["c"])
    assert report(splits).skipped == {"no completion": ["set/more.jsonl, line 2", "set/train-1.jsonl, line 2"]}
    said = capsys.readouterr().err
    assert (
        "test (my_test.jsonl)" in said and "not training on its split test" in said and "not read (notes.txt)" in said
    )
    assert answers(load("set", run_validation=True, test_split="test").evaluation) == ["d"]
    assert answers(load("set/m*.jsonl").train) == ["b", "d"]
    assert answers(load("set/more.jsonl", run_validation=True, eval_dataset="set").evaluation) == ["c"]
    with pytest.raises(InputError, match="has no split extra"):
        load("set", train_split="extra")


@pytest.mark.parametrize(
    ("names", "trained"),
    [
        ("wiki.train.txt wiki.valid.txt wiki.test.txt", 1),
        ("trainset.csv devset.csv test-00000-of-00001.csv", 1),
        ("billing.csv unit_test_writing.csv dev_tools.csv", 3),
    ],
)
def test_which_names_are_splits(load, names, trained):
    Path("set").mkdir()
    for name in names.split():
        Path("set", name).write_text("text\nSome words")
    assert len(load("set").train) == trained


@pytest.mark.parametrize("flag", ["train_split", "test_split", "dataset_config"])
def test_a_flag_that_no_source_uses_is_refused(load, flag):
    with pytest.raises(InputError, match=f"--{flag} x needs a source with"):
        load(rows(1), **{flag: "x"})


def test_typed_columns_are_read_as_their_owner_sees_them(load, answers):
    frame = pandas.DataFrame({"prompt": list("abc"), "completion": [4, None, 5]})
    assert answers(load(frame).train) == ["4", "5"]
    assert answers(load(frame.assign(completion=[0.1, 2, 3]).astype({"completion": "float32"})).train)[0] == "0.1"
    labelled = datasets.Dataset.from_dict({"prompt": ["a"], "completion": [1]})
    assert answers(load(labelled.cast_column("completion", datasets.ClassLabel(names=["no", "yes"]))).train) == ["yes"]


def test_a_folder_of_documents(load, tokenizer):
    Path("docs").mkdir()
    Path("docs/how to test.md").write_text("One")
    Path("docs/z.txt").write_text("Two")
    assert texts(load("docs").train, tokenizer) == [f"<s>One{END}", f"<s>Two{END}"]


def test_saved_and_live_dataset_dicts(load, answers):
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(rows(*"abc")), valid=datasets.Dataset.from_list(rows("d"))
    )
    splits.save_to_disk("saved", num_shards={"train": 2, "valid": 1})
    datasets.load_from_disk("saved")["train"].map(lambda row: row)  # leaves a file of its own there
    for source in ("saved", splits):
        loaded = load(source, run_validation=True)
        assert (answers(loaded.train), answers(loaded.evaluation)) == (["a", "b", "c"], ["d"])
    assert answers(load("saved/valid").train) == ["d"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The real library, on a folder that stands for the repository owner/name."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("repo").mkdir()
    configs = []
    for config in ("en", "fr"):
        splits = ("train", "validation", "test")
        for split in splits:
            write_jsonl(f"repo/{config}-{split}.jsonl", rows(f"{config} {split} 1", f"{config} {split} 2"))
        files = [{"split": split, "path": f"{config}-{split}.jsonl"} for split in splits]
        configs.append({"config_name": config, "data_files": files})
    Path("repo/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    real = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, *rest, **named: real({"owner/name": "repo"}[name], *rest, **named)
    )


def test_hub_ids_with_config_and_split(load, answers, hub):
    splits = load("owner/name", dataset_config="fr", run_validation=True)
    assert (answers(splits.train)[0], answers(splits.evaluation)[0]) == ("fr train 1", "fr validation 1")
    splits = load("owner/name:en:train[:1]", run_validation=True, test_split="test")
    assert (answers(splits.train), answers(splits.evaluation)[0]) == (["en train 1"], "en test 1")
    splits = load("owner/name:en", run_validation=True, eval_dataset="owner/name:fr")
    assert answers(splits.evaluation)[0] == "fr validation 1"
    with pytest.raises(InputError, match=r"(?s)Cannot load the dataset owner/name.*\['en', 'fr'\].*--dataset_config"):
        load("owner/name")


def test_samsum_goes_through_the_real_datasets_library(load, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("samsum").mkdir()
    Path("samsum/train.csv").write_text(
        'id,dialogue,summary\n1,"A: hi\nB: hi",They meet.\n2,,None.\n3,A: bye,A goes.\n'
    )
    Path("samsum/test.csv").write_text("id,dialogue,summary\n4,A: so,A speaks.\n")
    splits = load("samsum_dataset", samsum_dataset={"data_path": "samsum", "test_split": "test"}, run_validation=True)
    assert (len(splits.train), len(splits.evaluation)) == (2, 1)
    assert report(splits).skipped == {"no dialogue": ["row 2"]}
    with pytest.raises(InputError, match="Cannot load split validation"):
        load("samsum_dataset", data_path="samsum", run_validation=True)


def test_the_demo_set_has_its_own_validation_split(load):
    splits = load("demo_dataset", run_validation=True)
    assert (len(splits.train), len(splits.evaluation)) == (132, 20)
    assert not {row["dialogue"] for row in demo_rows("train")} & {row["dialogue"] for row in demo_rows("validation")}


def test_the_alpaca_and_grammar_recipes(load, answers):
    Path("alpaca.json").write_text(json.dumps([{"instruction": "Count", "output": n} for n in range(40)]))
    splits = load("alpaca_dataset", data_path="alpaca.json", run_validation=True)
    assert (len(splits.train), len(splits.evaluation), splits.prompt_format.name) == (38, 2, "alpaca")
    for name in "ab":
        Path(f"{name}.csv").write_text(f"input,target\nwrong,{name}\n")
    splits = load(
        "grammar_dataset", grammar_dataset={"train_split": "a.csv", "test_split": "b.csv"}, run_validation=True
    )
    assert (answers(splits.train), answers(splits.evaluation), splits.prompt_format.name) == (["a"], ["b"], "grammar")
    with pytest.raises(InputError, match=r"Name it with --alpaca_dataset.data_path"):
        load("alpaca_dataset")


CUSTOM = """
class Rows:
    def __init__(self, row):
        self.row = row
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return self.row

def get_custom_dataset(dataset_config, tokenizer, split):
    tokens = tokenizer.encode(f"<s>{split} {dataset_config.data_path}")
    return Rows({"input_ids": tokens, "attention_mask": [1] * len(tokens), "labels": tokens})

def broken(dataset_config, tokenizer, split):
    return 1 / 0
"""


def test_a_custom_dataset(load, answers):
    Path("mine.py").write_text(CUSTOM)
    splits = load("custom_dataset", custom_dataset={"file": "mine.py", "data_path": "here"}, run_validation=True)
    assert (answers(splits.train), answers(splits.evaluation)) == (["train here"] * 2, ["validation here"] * 2)
    Path("mine.py").write_text(CUSTOM.replace("{split} ", "{split}:"))
    assert answers(load("custom_dataset", file="mine.py", data_path="here").train)[0] == "train:here"
    with pytest.raises(InputError, match=r"mine.py, line 15: ZeroDivisionError"):
        load("custom_dataset", file="mine.py:broken")
    with pytest.raises(InputError, match="has no function missing"):
        load("custom_dataset", file="mine.py:missing")


def test_a_custom_collator_gets_the_raw_rows(load, answers):
    Path("mine.py").write_text(
        "get_custom_dataset = lambda config, tokenizer, split: ['<s>one', '<s>two']\n"
        "get_data_collator = lambda processor: lambda rows: processor(rows, return_tensors='pt')\n"
    )
    assert answers(load("custom_dataset", file="mine.py").train) == ["one", "two"]


def test_the_hold_out_is_small_seeded_and_apart(load, answers):
    splits = load(rows(*range(100)), run_validation=True)
    assert (len(splits.train), len(splits.evaluation)) == (95, 5)
    assert len({*answers(splits.train), *answers(splits.evaluation)}) == 100
    again, other = (load("rows.jsonl", run_validation=True, seed=seed).train.fingerprint() for seed in (42, 1))
    assert splits.train.fingerprint() == again != other
    assert load("rows.jsonl").evaluation is load(rows(1), run_validation=True).evaluation is None


def test_one_long_document_has_pieces_held_out(load):
    assert len(load("a.txt", "Some words. " * 200, context_length=32, run_validation=True).evaluation) >= 1


def test_a_mix_has_its_shares_and_leaves_no_row_out(load, answers):
    files = f"{write_jsonl('a.jsonl', rows(*range(60)))},{write_jsonl('b.jsonl', rows(*'abcdefgh'))}"
    assert len(load(files).train) == 68
    mix = load(files, dataset_weights="3,1").train
    counts = Counter(answers(mix))
    assert {counts[str(number)] for number in range(60)} == {1}
    assert sorted(counts[letter] for letter in "abcdefgh") == [2] * 4 + [3] * 4
    assert mix.fingerprint() == load(files.split(","), in_memory=True, dataset_weights=[0.75, 0.25]).train.fingerprint()
    splits = load(files, dataset_weights="1,1", run_validation=True)
    assert len(splits.evaluation) == 4 and not set(answers(splits.train)) & set(answers(splits.evaluation))
    with pytest.raises(InputError, match="one weight for each source"):
        load(files, dataset_weights=1)
