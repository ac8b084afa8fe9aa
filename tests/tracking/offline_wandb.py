"""Running the real wandb client without a network, and reading the log that it leaves."""

import json
import struct
from pathlib import Path

_BLOCK, _HEADER = 32768, struct.Struct("<IHB")
_LAST_PARTS = (1, 4)


def keep_offline(monkeypatch):
    """Nothing is sent, the machine is not probed, and nothing is written outside the test's folder."""
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(Path("wandb-home").absolute()))
    for name in ("_DISABLE_STATS", "_DISABLE_META", "_DISABLE_MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_{name}", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def _records(path):
    """The file is a LevelDB log of protobuf records, after a header of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), _HEADER.size, b""
    while at < len(content):
        if -at % _BLOCK < _HEADER.size:
            at += -at % _BLOCK
        _, length, kind = _HEADER.unpack_from(content, at)
        at += _HEADER.size + length
        parts += content[at - length : at]
        if kind in _LAST_PARTS:
            yield Record.FromString(parts)
            parts = b""


def logged(folder):
    """For each start of a run: what wandb knows of the run, its logged rows, and its exit code."""
    attempts = []
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime):
        records = list(_records(path))
        run, end = (next(getattr(each, kind) for each in records if each.HasField(kind)) for kind in ("run", "exit"))
        rows = [
            {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in each.history.item}
            for each in records
            if each.HasField("history")
        ]
        attempts.append((run, rows, end.exit_code))
    return attempts
