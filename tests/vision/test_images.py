import base64
from pathlib import Path

import datasets
import pytest
import torch
from PIL import Image

import finetune
from finetune.errors import InputError
from tests.support.runs import metrics
from tests.support.tiny import write_jsonl
from tests.vision.models import draw


@pytest.fixture
def prepare(vision_settings):
    draw("a.png", 40, 14)

    def prepare(dataset, family="mllama", **given):
        own = {"dataset": dataset, "eval_dataset": None, "run_validation": False}
        return finetune.prepare(**vision_settings(family) | own | given)

    return prepare


def asking(*parts):
    return {"messages": [{"role": "user", "content": [*parts, "What?"]}, {"role": "assistant", "content": "Noise"}]}


def test_every_way_of_giving_an_image_is_the_same_sample(prepare):
    pair, url = {"question": "What?", "answer": "Noise"}, base64.b64encode(Path("a.png").read_bytes()).decode()
    stored = datasets.Dataset.from_list([pair | {"image": "a.png"}]).cast_column("image", datasets.Image())
    llava = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "Noise"}]
    Path("set").mkdir()
    Path("set/b.png").write_bytes(Path("a.png").read_bytes())
    Path("set/rows.csv").write_text("file_name,question,answer\nb.png,What?,Noise\n")
    sources = [
        [asking({"type": "image", "image": "a.png"})],
        [asking({"type": "image", "image": Image.open("a.png")})],
        [asking({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{url}"}})],
        [asking({"type": "image"}) | {"images": ["a.png"]}],
        [asking() | {"image": Path("a.png").read_bytes()}],
        [{"conversations": llava, "image": "a.png"}],
        stored,
        "set",
    ]
    first, *others = (next(iter(prepare(source).train_dataloader)) for source in sources)
    assert first["labels"][first["input_ids"] == 512].tolist() == [-100]
    for batch in others:
        assert torch.equal(batch["input_ids"], first["input_ids"])
        assert torch.equal(batch["media"][0]["pixel_values"], first["media"][0]["pixel_values"])


def test_pixels_are_decoded_only_for_their_step(prepare, monkeypatch):
    decoded, load = [], Image.open("a.png").__class__.load
    monkeypatch.setattr("PIL.PngImagePlugin.PngImageFile.load", lambda image: decoded.append(1) or load(image))
    run = prepare([asking() | {"image": "a.png"}] * 6)
    assert not decoded
    assert len(next(iter(run.train_dataloader))["media"]) == 2 and decoded


def test_a_turned_photograph_gets_the_tokens_of_its_upright_shape(prepare):
    exif = Image.Exif()
    exif[274] = 6
    Image.open("a.png").save("turned.jpg", exif=exif)
    draw("upright.png", 14, 40)
    run = prepare([asking() | {"image": name} for name in ("turned.jpg", "upright.png")], "idefics3")
    assert run.train_dataloader.dataset[0] == run.train_dataloader.dataset[1] and run.train()["steps"] == 1
    assert len(
        prepare(
            [asking() | {"image": "a.png"}], "idefics3", split_images=False, output_dir="b"
        ).train_dataloader.dataset[0]["labels"]
    ) < len(run.train_dataloader.dataset[0]["labels"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asking() | {"image": "b.png"}, "an image is missing. b.png"),
        (asking() | {"image": "rows.jsonl"}, "an image cannot be read. Replace rows.jsonl"),
        (asking() | {"image": "https://example.org/a.png"}, "an image is a web address"),
        (asking({"type": "image"}), "the messages and the image column differ"),
    ],
)
def test_a_bad_image_is_reported_with_its_row(prepare, row, message):
    write_jsonl("rows.jsonl", [asking() | {"image": "a.png"}, row])
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: {message}"):
        prepare("rows.jsonl")
    assert len(prepare("rows.jsonl", skip_bad_rows=True).train_dataloader.dataset) == 1


def test_damage_that_shows_only_in_the_pixels_is_reported_at_its_step(prepare):
    draw("big.jpg", 200, 200)
    Path("big.jpg").write_bytes(Path("big.jpg").read_bytes()[:5000])
    run = prepare(write_jsonl("rows.jsonl", [asking() | {"image": "big.jpg"}]))
    with pytest.raises(InputError, match=r"rows.jsonl, line 1: an image cannot be read.*truncated"):
        run.train()


def test_a_changed_image_is_other_data(prepare):
    before = prepare(write_jsonl("rows.jsonl", [asking() | {"image": "a.png"}]))
    draw("a.png", 41, 14)
    assert prepare("rows.jsonl").train_dataloader.dataset.fingerprint() != before.train_dataloader.dataset.fingerprint()
    with pytest.raises(InputError, match="line 1: an image has changed"):
        before.train()


def test_a_shortened_prompt_keeps_its_image(prepare):
    row = asking("word " * 50, {"type": "image", "path": "a.png"}, "word " * 50)
    [sample] = prepare([row], context_length=30).train_dataloader.dataset
    assert len(sample["input_ids"]) <= 30 and sample["input_ids"].count(512) == 1


CUSTOM = """
import random
from PIL import Image

def get_custom_dataset(dataset_config, processor, split):
    return ["a.png"]

def get_data_collator(processor):
    def collate(paths):
        texts = ["<s>user:<|image|>What?<|endoftext|>assistant:Noise" + END for _ in paths]
        batch = processor(text=texts, images=[[Image.open(path)] for path in paths], return_tensors="pt")
        batch["labels"] = batch["input_ids"].clone()
        batch["labels"][:, :START] = -100
        return batch
    return collate
"""


def test_a_custom_collator_gives_the_same_step_as_messages(prepare):
    run = prepare([asking() | {"image": "a.png"}], output_dir="messages")
    start = len(run.train_dataloader.dataset.prompt_and_answer(0)[0])
    run.train()
    Path("mine.py").write_text(CUSTOM.replace("START", str(start)).replace("END", "'<|endoftext|>'"))
    custom = prepare("custom_dataset", file="mine.py")
    custom.train()
    assert custom.generate({"prompt": "What?", "image": "a.png"}) == run.generate({"prompt": "What?", "image": "a.png"})
    with pytest.raises(InputError, match="image tokens and no image"):
        prepare([{"input_ids": [1, 512, 5, 6]}], output_dir="blind")
    assert metrics("out")[0]["grad_norm"] == pytest.approx(metrics("messages")[0]["grad_norm"], abs=1e-6)

    Path("mine.py").write_text(CUSTOM.replace("START", "0").replace("END", "str(random.random())"))
    run = prepare("custom_dataset", file="mine.py", output_dir="random")
    assert 512 not in run.train_dataloader.dataset[0]["labels"] and run.train()["steps"] == 1
