"""Teach SmolVLM-256M to name coloured shapes in a fixed form, on pictures that this script draws.

python recipes/shapes.py [--output_dir runs/shapes]
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

import finetune

COLOURS = ("red", "green", "blue", "yellow", "purple", "black")
SHAPES = ("circle", "square", "triangle")
QUESTION = "What is in this picture?"


def draw(path: Path, rng: random.Random) -> str:
    """Draw a shape, and return what the model should say of it."""
    colour, shape, radius = rng.choice(COLOURS), rng.choice(SHAPES), rng.randint(40, 80)
    centre = (rng.randint(radius, 256 - radius), rng.randint(radius, 256 - radius), radius)
    image = Image.new("RGB", (256, 256), "white")
    sides = {"circle": 64, "square": 4, "triangle": 3}[shape]
    ImageDraw.Draw(image).regular_polygon(centre, sides, fill=colour)
    image.save(path)
    return f"shape: {shape}, colour: {colour}"


def write_split(folder: Path, split: str, count: int) -> None:
    rng = random.Random(split)
    with (folder / f"{split}.jsonl").open("w") as file:
        for number in range(count):
            image = f"{split}-{number}.png"  # relative to the data file
            print(json.dumps({"image": image, "question": QUESTION, "answer": draw(folder / image, rng)}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/shapes"))
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    arguments = parser.parse_args()
    pictures = arguments.output_dir / "pictures"
    pictures.mkdir(parents=True, exist_ok=True)
    write_split(pictures, "train", 64)
    write_split(pictures, "validation", 12)

    run = finetune.prepare(
        config="smolvlm-lora",
        model_name=arguments.model_name,
        dataset=pictures / "train.jsonl",
        eval_dataset=pictures / "validation.jsonl",
        output_dir=arguments.output_dir,
    )
    new = pictures / "new.png"
    truth = draw(new, random.Random("new"))
    before = run.generate({"question": QUESTION, "image": new})
    results = run.train()
    print(f"held-out loss  {results['before']['eval_loss']:.3f} -> {results['eval_loss']:.3f}")
    print(f"a new picture  {truth}\nbefore         {before}")
    print(f"after          {run.generate({'question': QUESTION, 'image': new})}")


if __name__ == "__main__":
    main()
