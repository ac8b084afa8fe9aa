"""Publishing a model on the Hub."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from finetune.config.training_settings import HubSettings
from finetune.errors import InputError, TrainingError, first_line

_LOG_IN = "Run `hf auth login` or set HF_TOKEN, with a token that may write."
# An earlier upload's would be loaded in place of the new ones.
_OF_A_MODEL = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json")


def check_token(settings: HubSettings) -> str:
    """It changes nothing on the Hub. Returns the repository's name with its owner."""
    if not get_token():
        raise InputError(f"--push_to_hub needs a Hub token, and there is none. {_LOG_IN}")
    with _refused(settings):
        account = HfApi().whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError(f"The Hub token of {account['name']} may only read. {_LOG_IN}")
    name = str(settings.push_to_hub)
    return name if "/" in name else f"{account['name']}/{name}"


def open_repository(settings: HubSettings) -> str:
    """Only making it shows whether this token may."""
    api, name = HfApi(), check_token(settings)
    with _refused(settings):
        api.create_repo(name, private=settings.hub_private, exist_ok=True)
        api.auth_check(name, write=True)  # one that exists is not made, whoever owns it
        is_private = api.model_info(name).private
    if settings.hub_private and not is_private:
        raise InputError(f"{name} exists on the Hub, and is public. Choose another, or add --hub_private false.")
    return name


@contextmanager
def _refused(settings: HubSettings) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client and its HTTP library each raise types of their own
        raise InputError(
            f"Cannot publish to {settings.push_to_hub}: {first_line(error)}\nCheck the network and the name. {_LOG_IN}"
        ) from error


def upload(name: str, files: Mapping[str, Path | bytes], retry: str) -> str:
    """As one commit, so that a failure leaves the repository as it was. Returns its address."""
    api = HfApi()
    try:
        operations: list[CommitOperation] = [CommitOperationAdd(path, content) for path, content in files.items()]
        if any(map(_OF_A_MODEL.fullmatch, files)):
            earlier = filter(_OF_A_MODEL.fullmatch, api.list_repo_files(name))
            operations += [CommitOperationDelete(path) for path in earlier if path not in files]
        api.create_commit(name, operations, commit_message="Upload a fine-tuned model")
    except Exception as error:
        raise TrainingError(
            f"The upload to {name} failed: {first_line(error)}\nThe model is saved here. To try again:\n  {retry}"
        ) from error
    return f"{api.endpoint}/{name}"


def files_in(folder: Path, names: list[str] | None = None) -> dict[str, Path | bytes]:
    """These files and folders of it, or all."""
    tops = sorted(folder.iterdir()) if names is None else [folder / name for name in names]
    paths = (path for top in tops for path in (top, *sorted(top.rglob("*"))) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}
