"""Rows that no flag describes: here, who takes part in each bundled dialogue.

python -m finetune --config demo --dataset custom_dataset --custom_dataset.file recipes/custom_dataset.py
"""

import json
from pathlib import Path

DIALOGUES = Path(__file__).parents[1] / "data" / "dialogues"


def get_custom_dataset(dataset_config, tokenizer, split):
    """Rows of any known format will do. Tokens, as llama-cookbook returns them, are one such format."""
    for line in (DIALOGUES / f"{split}.jsonl").read_text(encoding="utf-8").splitlines():
        dialogue = json.loads(line)["dialogue"]
        speakers = dict.fromkeys(turn.partition(":")[0] for turn in dialogue.splitlines() if ":" in turn)
        yield {"context": dialogue, "question": "Who takes part?", "answer": ", ".join(speakers)}
