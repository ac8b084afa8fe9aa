"""YAML configs: reading one, and where those that ship with the package lie."""

from pathlib import Path
from typing import Any

import yaml

from finetune.config.dataset_names import expanded
from finetune.errors import InputError, first_line

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds them inside the package; a checkout, beside it.
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent

DEMO_DATA = _ROOT / "data" / "dialogues"


def bundled_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / "configs").glob("*.yaml"))}


def holds_json(name: object) -> bool:
    return str(name).replace("-", "_").endswith(("chat_template_kwargs", "reward_schema"))


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as text, since YAML's own guesses turn `2024_01` into a number and `no` into false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            # No schema says what types such an object holds, so there YAML's guess has to do.
            if holds_json(key.value) and isinstance(value, yaml.MappingNode):
                mapping[key.value] = yaml.safe_load(yaml.serialize(value, Dumper=yaml.BaseDumper))
        return mapping


def read_config(file_or_name: str) -> dict[str, Any]:
    """The settings in a file, or in the bundled config of that name."""
    path = expanded(file_or_name)
    if not path.is_file():
        bundled = bundled_configs()
        if file_or_name.removesuffix(".yaml") not in bundled:
            raise InputError(
                f"There is no config file {file_or_name}. Give a YAML file's path, or one of: {', '.join(bundled)}."
            )
        path = bundled[file_or_name.removesuffix(".yaml")]
    try:
        content = yaml.load(path.read_bytes(), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}. Correct the YAML there.") from error
    except (yaml.YAMLError, OSError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. It should be YAML, saved as UTF-8.") from error
    if content is not None and not isinstance(content, dict):
        raise InputError(f"{path} does not hold settings. Write one `name: value` on each line.")
    return content or {}
