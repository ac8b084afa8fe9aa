"""The object that `finetune.load` returns."""

from collections.abc import Mapping
from typing import Any

from finetune.commands.evaluate import evaluate
from finetune.config.load import by_full_name
from finetune.config.verb_settings import EvaluateSettings
from finetune.generation.asking import Asking
from finetune.generation.generator import Generator
from finetune.runs.loading import reopen


class LoadedRun(Asking):
    """A stored run's model. On several processes, all of them call each method."""

    def __init__(self, checkpoint: str, flags: Mapping[str, Any]) -> None:
        opened = reopen(checkpoint, flags)
        self._checkpoint, self._flags, self._built = checkpoint, dict(flags), opened.tuned()
        self.model, self.tokenizer = self._built.model, opened.encoder.tokenizer
        generator = Generator(self.model, self.tokenizer, opened.precision, opened.world)
        super().__init__(generator, opened.encoder, opened.asking_format, opened.settings)
        self._was_formatted = opened.was_formatted

    def evaluate(self, dataset: Any = None, compare: bool = False, **settings: Any) -> dict[str, Any]:
        """What `finetune evaluate --json` prints. `compare` loads the base model too."""
        flags = self._flags | by_full_name(settings) | ({} if dataset is None else {"eval_dataset": dataset})
        return evaluate(EvaluateSettings(checkpoint=self._checkpoint, compare=compare), flags, self._built)[0]
