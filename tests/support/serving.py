"""`finetune serve` as a process of its own, and the official client."""

import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import openai

from tests.support.ranks import free_port


@contextmanager
def served(*arguments):
    port = free_port()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    command = [sys.executable, "-m", "finetune", *arguments, "--port", str(port)]
    with Path("serve.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + 240
            while not _answers(client):
                assert process.poll() is None and time.monotonic() < deadline, Path("serve.log").read_text()
                time.sleep(0.3)
            yield client
        finally:
            process.terminate()
    assert process.returncode == 0 and not _answers(client), Path("serve.log").read_text()


def _answers(client):
    try:
        return bool(client.models.list())
    except openai.APIConnectionError:
        return False


def plain_and_streamed(client, model, text, **options):
    asked = {"model": model, "messages": [{"role": "user", "content": text}], **options}
    pieces = (chunk.choices[0].delta.content for chunk in client.chat.completions.create(**asked, stream=True))
    streamed = "".join(filter(None, pieces))
    return client.chat.completions.create(**asked).choices[0].message.content.strip(), streamed.strip()
