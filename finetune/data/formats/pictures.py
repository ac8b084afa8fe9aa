"""Putting a row's images into its conversation."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.data.formats.cells import data_of
from finetune.data.formats.examples import IMAGE_MARK, Conversation, Turn
from finetune.data.images import picture_of
from finetune.data.reading.rows import Malformed

IMAGE_COLUMNS = ("images", "image", "image_path", "file_name")

_LLAVA_MARK = "<image>"


def with_pictures(conversation: Conversation, cells: Mapping[str, Any], folder: Path) -> Conversation:
    """A column's images fill the messages' empty image parts, or their `<image>` marks, or go before the first text."""
    given = _listed(next((cells[name] for name in IMAGE_COLUMNS if cells.get(name) is not None), None))
    turns = conversation.turns
    if not any(turn.images for turn in turns):
        turns = [_marked(turn) if turn.role == "user" else turn for turn in turns] if given else turns
        if given and not any(turn.images for turn in turns):
            first = next((index for index, turn in enumerate(turns) if turn.role == "user"), 0)
            opening = turns[first].saying(IMAGE_MARK * len(given) + turns[first].content)
            turns = [*turns[:first], opening._replace(images=(None,) * len(given)), *turns[first + 1 :]]
    places = sum(image is None for turn in turns for image in turn.images)
    if places != len(given):
        raise Malformed("the messages and the image column differ in their number of images", "Give each its place.")
    if any(turn.images and turn.role == "assistant" for turn in turns):
        raise Malformed("an answer holds an image", "A model can only write text. Move it to the user's turn.")
    waiting = iter(given)
    filled = [
        turn._replace(images=tuple(picture_of(next(waiting) if i is None else i, folder) for i in turn.images))
        for turn in turns
    ]
    return replace(conversation, turns=filled, pair=None) if given or any(t.images for t in turns) else conversation


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str) and (not cell.strip() or cell.lstrip().startswith("[")):
        cell = data_of(cell, "images")
    if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1:
        return [image for image in cell if image is not None]
    return [] if cell is None else [cell]


def _marked(turn: Turn) -> Turn:
    marked = turn.saying(turn.content.replace(f"{_LLAVA_MARK}\n", IMAGE_MARK).replace(_LLAVA_MARK, IMAGE_MARK))
    return marked._replace(images=(None,) * turn.content.count(_LLAVA_MARK))
