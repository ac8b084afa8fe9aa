"""Loading a sample's images, when its step has come."""

from dataclasses import dataclass
from functools import cached_property

from finetune.config.data_settings import Recipe
from finetune.data.custom import CustomDataset
from finetune.data.encoding.vision import Media, Vision
from finetune.data.images import COLLATED
from finetune.data.reading.rows import RowProblem
from finetune.data.samples import Samples
from finetune.errors import InputError


@dataclass
class MediaLoader:
    vision: Vision
    custom_recipe: Recipe

    def __call__(self, samples: Samples, index: int) -> Media:
        tokens, entries = samples.cell("tokens", index).tolist(), samples.cell("media", index)
        try:
            if entries and entries[0].startswith(COLLATED):
                return self._custom.media(entries[0], tokens)
            return self.vision.media(tokens, entries)
        except RowProblem as problem:
            raise InputError(f"{samples.where(index)}: {problem.cause}. {problem.remedy}") from problem

    @cached_property
    def _custom(self) -> CustomDataset:
        return CustomDataset(self.custom_recipe, self.vision.processor, sees_images=True)
