"""All that finetune takes from its libraries without a promise that it stays. Nothing public does the same.

tests/test_private_apis.py fails, by name, when an upgrade moves one of them. ruff keeps such uses out of other files.
"""

import copy
import dataclasses
import enum
import pathlib
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import IO, Any

import torch
import torch.distributed.checkpoint
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from transformers import PretrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightRenaming
from transformers.core_model_loading import revert_weight_conversion as revert_weight_conversion
from transformers.utils.hub import cached_file

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # the attribute that a layer calls in order to be recomputed

foreach_copy_, foreach_div_, foreach_norm = torch._foreach_copy_, torch._foreach_div_, torch._foreach_norm
flash_attention_forward = torch.ops.aten._flash_attention_forward
flash_attention_backward = torch.ops.aten._flash_attention_backward


def softmax_backward_(gradient: Tensor, probabilities: Tensor) -> None:
    torch._softmax_backward_data(gradient, probabilities, -1, probabilities.dtype, grad_input=gradient)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def local_shape_and_offset(tensor: DTensor) -> tuple[Sequence[int], Sequence[int]]:
    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def keep_integers_uncast(unit: Any) -> None:
    """For an FSDP unit on torch 2.11, whose parameters were turned into integers after it was sharded.

    Its mixed-precision policy would cast them too, and no public option exempts one parameter.
    """

    def without_cast(apply_policy: Callable[[Any], None], policy: Any) -> None:
        apply_policy(dataclasses.replace(policy, param_dtype=None))

    for parameter in unit._get_fsdp_state()._fsdp_param_group.fsdp_params:
        parameter.reset_sharded_param()
        if not parameter.sharded_param.is_floating_point():
            parameter.init_dtype_attrs = partial(without_cast, parameter.init_dtype_attrs)


def mark_rows_dynamic(tensor: Tensor) -> None:
    torch._dynamo.mark_dynamic(tensor, 0)


def recompile_limit(variants: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=variants)  # type: ignore[no-any-return]


def default_compile_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir  # slow to import

    return default_cache_dir()


def attention_name(transformer: PreTrainedModel) -> str:
    return str(transformer.config._attn_implementation)


def with_attention(config: PretrainedConfig, name: str) -> PretrainedConfig:
    """A copy that names another attention function. The public way changes a whole model."""
    other = copy.copy(config)
    other._attn_implementation_internal = name
    return other


def for_next_token(model: PreTrainedModel, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The cache, the mask and whatever else a family carries from one pass of `generate` to the next."""
    return model._update_model_kwargs_for_generation(outputs, model_kwargs, is_encoder_decoder=False)  # type: ignore[operator,no-any-return]


def experts_activation(experts: Any) -> Callable[[Tensor], Tensor]:
    """What lies between their two products."""
    return experts._apply_gate if experts.has_gate else experts.act_fn  # type: ignore[no-any-return]


def expected_leftovers(transformer: PreTrainedModel) -> list[str]:
    """Patterns for the stored weights that the model is known not to have."""
    parts = (each for each in transformer.modules() if isinstance(each, PreTrainedModel))
    return [pattern for part in parts for pattern in part._keys_to_ignore_on_load_unexpected or ()]


def note_stored_names(transformer: PreTrainedModel, names: Iterable[str]) -> None:
    """`from_pretrained` notes which prefixes the files have, and saves with them. A model built empty assumes none."""
    conversions = get_model_conversion_mapping(transformer, add_legacy=False)
    prefixes = [each for each in conversions if isinstance(each, PrefixChange)]
    for name in names if prefixes else ():
        for each in conversions:
            name = each.rename_source_key(name)[0] if isinstance(each, WeightRenaming) else name
    if any(each.was_used() for each in prefixes):
        kept: Any = [each for each in conversions if not isinstance(each, PrefixChange) or each.was_used()]
        transformer._weight_conversions = kept


def layer_class_names(transformer: PreTrainedModel) -> Sequence[str]:
    return list(transformer._no_split_modules or ())


def optional_file(model: str, name: str, revision: str | None = None) -> str | None:
    """A file of a folder or a Hub model. Unlike a missing file, a missing model or network is still an error."""
    return cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)


def sheet_xml(sheet: Any) -> IO[bytes]:
    """Of a worksheet that openpyxl opened as read-only."""
    return sheet._get_source()  # type: ignore[no-any-return]


class MetadataUnpickler(pickle.Unpickler):
    """Reads the `.metadata` of a distributed checkpoint, and runs no code from it. torch's own reader would."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":  # the second is Python 3.13's
            return pathlib.PosixPath
        found = vars(sys.modules[module]).get(name) if module in _SAFE else None
        if found is None or not _SAFE[module](found):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint needs")
        return found


def _is_record(found: Any) -> bool:
    """By kind and not by name, so that a later torch may add or rename some."""
    is_data = isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, enum.Enum))
    return is_data and found.__module__.startswith("torch.distributed.checkpoint.")


_SAFE: dict[str, Callable[[Any], bool]] = {
    "torch.distributed.checkpoint.metadata": _is_record,
    "torch.distributed.checkpoint.filesystem": _is_record,
    "torch.serialization": lambda found: found is torch.serialization._get_layout,
    "torch": lambda found: found is torch.Size or isinstance(found, torch.dtype),
}
