"""The wiring from settings to loaders, with the model and training mocked."""

from unittest.mock import MagicMock

import datasets
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

import finetune
from finetune.commands import plan, train, trainable
from finetune.parallel.world import World

# BOS, "Summarize this dialog:", "---", "Summary:", four words of summary and EOS.
TOKENS_BESIDE_THE_DIALOGUE = 11


class RankAlone(World):
    """One rank of several, without the others."""

    def gather(self, value):
        return [value]

    def on_main(self, action):
        return action()

    once_per_node = on_main

    def for_background(self):
        return self


@pytest.fixture
def prepare(monkeypatch):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    monkeypatch.setattr(plan, "tokenizer_and_vision", lambda *_: (tokenizer, None))
    monkeypatch.setattr(plan, "load_config", lambda _: LlamaConfig())
    monkeypatch.setattr(plan, "hub_commit", lambda _: None)
    monkeypatch.setattr(train, "BaseRecord", MagicMock())
    for module, name in ((trainable, "build_model"), (trainable, "choose_forward"), (train, "build_step")):
        monkeypatch.setattr(module, name, MagicMock())

    def prepare(tokens, rank=0, ranks=1, **settings):
        row = {
            "id": "1",
            "dialogue": "word " * (tokens - TOKENS_BESIDE_THE_DIALOGUE),
            "summary": "four words of summary",
        }
        load_dataset = MagicMock(return_value=[row] * 2048)
        monkeypatch.setattr(datasets, "load_dataset", load_dataset)
        monkeypatch.setattr(train, "join_world", lambda *_, **__: RankAlone(rank, ranks, torch.device("cpu")))
        run = finetune.prepare(model_name="some/model", batch_size_training=8, val_batch_size=1, **settings)
        assert [(call.args, call.kwargs) for call in load_dataset.call_args_list] == [
            (("knkarthick/samsum",), {"split": split}) for split in ("train", "validation")
        ]
        assert len(run.train_dataloader.dataset[0]["input_ids"]) == tokens
        return run

    return prepare


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (0, 2), (1, 2)])
@pytest.mark.parametrize(
    ("tokens", "lengths"),
    [(36, {1: (2, 17), 2: (1, 8)}), (61, {1: (3, 30), 2: (1, 15)}), (75, {1: (4, 37), 2: (2, 18)})],
)
def test_the_cookbooks_loader_lengths(prepare, tokens, lengths, rank, ranks):
    run = prepare(tokens, rank, ranks, packing_style="concat", drop_last=True)
    loaders = (run.train_dataloader, run.eval_dataloader)
    assert tuple(map(len, loaders)) == tuple(len(list(loader)) for loader in loaders) == lengths[ranks]
    for loader, rows in zip(loaders, (8, 1), strict=True):
        for batch in loader:
            assert {batch[key].shape for key in ("input_ids", "labels", "attention_mask")} == {(rows, 4096)}
            assert batch["attention_mask"].all()


@pytest.mark.parametrize(
    ("settings", "batches", "width"),
    [({}, 3, 4096), ({"packing_style": "concat"}, 3, 4096), ({"batching_strategy": "padding"}, 256, 36)],
)
def test_by_default_nothing_is_dropped(prepare, settings, batches, width):
    loader = prepare(36, **settings).train_dataloader
    assert len(loader) == batches
    assert {batch["input_ids"].shape[1] for batch in loader} == {width}
    assert sum(batch["attention_mask"].sum() for batch in loader) == 2048 * 36
    assert sum((batch["labels"] != -100).sum() for batch in loader) == 2048 * 5
