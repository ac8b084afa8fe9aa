"""`finetune serve`: a run as a plain model's folder, behind `transformers serve`."""

import json
import logging
import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.commands.export import export_run, termination_raises
from finetune.config.dataset_names import expanded
from finetune.config.verb_settings import ExportSettings, ServeSettings
from finetune.errors import InputError, TrainingError
from finetune.files import remove_abandoned_staging, staging_in
from finetune.tracking.console import start_logging

if TYPE_CHECKING:
    from finetune.runs.stored import StoredRun

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"
# The server never turns sampling on for a request's temperature. So it is on, and by default as good as greedy.
_SAMPLING = {
    "do_sample": True,
    "temperature": 1e-6,
    "top_k": 0,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "num_beams": 1,
}


def serve(settings: ServeSettings) -> None:
    start_logging()
    if not all(map(find_spec, ("fastapi", "uvicorn", "openai"))):
        raise InputError("serve needs transformers' server. Install it with: pip install 'finetune-llama[serve]'")
    if not expanded(settings.checkpoint).is_dir():
        raise InputError(f"--checkpoint {settings.checkpoint} is not a folder. Give a run's folder, or a checkpoint.")
    try:
        socket.create_server((_HOST, settings.port)).close()
    except OSError as error:
        raise InputError(f"Cannot listen on port {settings.port}: {error.strerror}. Choose another --port.") from error

    from finetune.data.cache import cache_root
    from finetune.generation.asking import warn_if_formatted
    from finetune.runs.stored import open_run

    # The server takes the folder's path for the model's name, and refuses requests for any other.
    name, home = expanded(settings.checkpoint).resolve().name, cache_root(None) / "served"
    origin = open_run(settings.checkpoint)
    warn_if_formatted(origin.was_formatted)
    home.mkdir(parents=True, exist_ok=True)
    remove_abandoned_staging(home)
    try:
        with termination_raises(""), staging_in(home) as staging:
            _as_plain_model(origin, settings, staging / name)
            log.info(f"Starting http://{_HOST}:{settings.port}/v1, with the model {name!r}. Ctrl-C stops it.")
            _run_server(name, settings, staging)
    except KeyboardInterrupt:
        log.info("Stopped.")


def _as_plain_model(origin: "StoredRun", settings: ServeSettings, folder: Path) -> None:
    from finetune.data.prompt_format import serving_template

    if origin.is_checkpoint or origin.adapter():
        others = settings.model_dump(include={"checkpoint", "model_name", "trust_remote_code"})
        export_run(ExportSettings(output_dir=str(folder), **others))
    else:
        folder.mkdir()
        for path in origin.path.absolute().iterdir():
            (folder / path.name).symlink_to(path)

    def rewrite(name: str, content: str) -> None:
        (folder / name).unlink(missing_ok=True)  # it may be a link to the run's own
        (folder / name).write_text(content, encoding="utf-8")

    def read(name: str) -> dict[str, object]:
        return dict(json.loads((folder / name).read_bytes())) if (folder / name).exists() else {}

    rewrite("generation_config.json", json.dumps(read("generation_config.json") | _SAMPLING))
    if origin.prompt_format:
        has_bos = bool(read("tokenizer_config.json").get("bos_token"))
        rewrite("chat_template.jinja", serving_template(origin.prompt_format, has_bos))


def _run_server(name: str, settings: ServeSettings, working_folder: Path) -> None:
    options = ["--host", _HOST, "--port", str(settings.port), "--device", settings.device]
    options += ["--trust-remote-code"] * settings.trust_remote_code
    # -P: a run may have the name of a module.
    command = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", *options, "--", name]
    environment = os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with subprocess.Popen(command, cwd=working_folder, env=environment) as server:
        try:
            if server.wait():
                raise TrainingError(f"The server ended with the code {server.returncode}. Its messages are above.")
        finally:
            server.terminate()
            server.wait()
