"""Where the configs and sample data that ship with the package lie."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds them inside the package; a checkout, beside it.
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent

DEMO_DATA = _ROOT / "data" / "dialogues"


def bundled_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_ROOT / "configs").glob("*.yaml"))}
