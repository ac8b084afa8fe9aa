"""`serve` beside `generate`. The tutorial's test serves an adapter."""

import os
import socket
from pathlib import Path

import pytest

import finetune
from finetune.cli import run_command
from tests.support.serving import plain_and_streamed, served


@pytest.mark.long
def test_a_whole_chat_model_is_asked_inside_its_trained_prompt(settings, brief_files):
    run = finetune.prepare(**settings | brief_files | {"chat_template": "plain", "lr": 1e-2, "num_epochs": 4})
    run.train()
    before = {path: path.read_bytes() for path in Path("out").glob("*.j*")}
    with served("serve", "--checkpoint", "out") as client:
        for text in ("Ana: Lunch at one?", "Ben: {{ 'no' }}"):
            assert plain_and_streamed(client, "out", text, max_tokens=12) == (run.generate(text, 12),) * 2
        asked = {"model": "out", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12}
        prompt = run.tokenizer.apply_chat_template(
            [{"role": "user", "content": "Summarize this dialog:\nHi"}], add_generation_prompt=True
        )
        assert client.chat.completions.create(**asked).usage.prompt_tokens == len(prompt["input_ids"])
        assert (
            len(
                {
                    client.chat.completions.create(**asked, temperature=2, seed=seed).choices[0].message.content
                    for seed in (1, 2)
                }
            )
            == 2
        )
    assert before == {path: path.read_bytes() for path in before}
    assert not list(Path(os.environ["XDG_CACHE_HOME"], "finetune", "served").iterdir())


def test_a_port_in_use_is_refused(tiny_model, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run_command(["serve", "--checkpoint", tiny_model(), "--port", str(taken.getsockname()[1])]) == 2
    assert "Choose another --port" in capsys.readouterr().err
