"""Loading a vision model's processor."""

import logging
from typing import Any

from transformers import AutoProcessor, PreTrainedTokenizerBase

from finetune.config.schema import Settings
from finetune.errors import InputError
from finetune.model.hub import loading
from finetune.model.loading import model_location

log = logging.getLogger(__name__)


def load_processor(settings: Settings, tokenizer: PreTrainedTokenizerBase) -> Any:
    """It shares the tokenizer, which gets its chat template."""
    name = model_location(settings)
    with loading("processor", name):
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    if not hasattr(processor, "image_processor"):
        raise InputError(f"{name} has no image processor. Save its processor there too, with save_pretrained.")
    processor.tokenizer = tokenizer
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    if "split_images" in settings.model_fields_set:
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = settings.split_images
        else:
            log.warning("--split_images has no effect on this model.")
    return processor
