"""Full fine-tuning of a part of the model."""

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from finetune.config.schema import Settings
from finetune.errors import InputError
from finetune.model.architectures import language_only_parameters, sees_images


def check_freezing(settings: Settings, config: PretrainedConfig) -> None:
    if settings.freeze_LLM_only and not sees_images(config):
        raise InputError(
            f"--freeze_LLM_only trains the parts that see images, and {settings.model_name} has none. "
            "Leave it out, or use --freeze_layers."
        )
    if settings.freeze_layers and settings.num_freeze_layers > (layers := config.get_text_config().num_hidden_layers):
        raise InputError(f"--num_freeze_layers is {settings.num_freeze_layers}. Give at most the model's {layers}.")


def freeze(model: PreTrainedModel, settings: Settings) -> None:
    if settings.freeze_LLM_only:
        for parameter in language_only_parameters(model):
            parameter.requires_grad_(False)
    if settings.freeze_layers:
        _decoder_layers(model)[: settings.num_freeze_layers].requires_grad_(False)


def _decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise InputError(f"The layers of a {model.config.model_type} model cannot be found. Leave out --freeze_layers.")
