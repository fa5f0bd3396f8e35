import os
import pty
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from serve_app import Client
from serve_app.errors import (
    GenerationError,
    GptjError,
    OverloadedError,
    RequestError,
    SettingsError,
    UnavailableError,
)
from tests.support.http import ENDLESS, PATIENCE, POISON, Troubled, serving

pytestmark = pytest.mark.slow

PROMPT = "The meaning of life is"
GREEDY = ("--temperature", "0", "--max-tokens", "6")


@pytest.fixture
def client(api):
    with Client(api.url) as client:
        yield client


@pytest.fixture
def unanswered_url():
    """A port of ours that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def complete(url, *arguments, **more):
    command = [sys.executable, "-m", "serve_app", "complete", "--url", url, *arguments]
    more = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **more}
    return subprocess.run(command, timeout=PATIENCE, check=False, **more)


def test_generate_stream_and_score_equal_transformers(client, reference):
    ids, options = reference.ids(PROMPT), {"temperature": 0, "max_tokens": 6}
    (whole,) = client.generate(np.array(ids), **options)
    assert (whole.text, whole.token_ids) == (reference.text(PROMPT, 6), reference.greedy(ids, 6))
    assert "".join(piece.text for piece in client.stream(PROMPT, **options)) == whole.text
    (score,) = client.score(" life is", context="The meaning of")
    assert score.token_logprobs == pytest.approx(reference.logprobs(ids)[-2:], abs=1e-3)


def test_choices_say_which_prompt_they_continue(client):
    beams = client.generate(["a", "b"], n=2, num_beams=2, max_tokens=2)
    assert [(beam.prompt_index, beam.index) for beam in beams] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert beams[0].score >= beams[1].score


def test_dropping_a_stream_ends_the_generation(api, client):
    before = api.engine_client.stats().generated_tokens
    next(client.stream(PROMPT, **ENDLESS))
    api.engine_client.wait_until_idle()
    assert api.engine_client.stats().generated_tokens - before < ENDLESS["max_tokens"]


def test_errors_are_the_ones_that_the_engine_raises(client):
    with pytest.raises(RequestError, match=r"^top_p: must be at most 1") as refusal:
        client.stream(PROMPT, top_p=2)
    assert refusal.value.field == "top_p"
    with pytest.raises(GenerationError):
        client.generate([POISON])
    with pytest.raises(GenerationError):
        list(client.stream([POISON]))
    with pytest.raises(SettingsError, match="http://"):
        Client("localhost:8000")


def test_retries_wait_as_told_and_are_bounded(api):
    engine_client = Troubled(api.engine_client, [OverloadedError("full")] * 3)
    with serving(engine_client) as server, Client(server.url, retries=1) as client:
        with pytest.raises(OverloadedError, match="full"):
            client.generate(PROMPT)
        assert len(engine_client.errors) == 1
        started = time.monotonic()
        assert list(client.stream(PROMPT, max_tokens=1))[-1].finish_reason
        assert time.monotonic() - started >= 1


def test_silence_times_out(api):
    with Client(api.url, timeout=0.2) as client, pytest.raises(UnavailableError, match="timed out"):
        client.generate(PROMPT, **ENDLESS)
    api.engine_client.wait_until_idle()


def test_the_key_comes_from_the_caller_or_the_environment(api, monkeypatch):
    with serving(api.engine_client, api_key="sesame") as server:
        with pytest.raises(GptjError, match="API key"):
            Client(server.url).score("a")
        assert Client(server.url + "/v1/", api_key="sesame").score("a")
        monkeypatch.setenv("GPTJ_API_KEY", "sesame")
        assert Client(server.url).score("a")


def test_complete_prints_the_new_text(api, reference):
    done = complete(api.url, PROMPT, *GREEDY)
    assert (done.returncode, done.stdout.decode()) == (0, reference.text(PROMPT, 6) + "\n")
    beam = api.choice(PROMPT, num_beams=2, max_tokens=6)["text"]
    assert complete(api.url, PROMPT, *GREEDY, "--num-beams", "2").stdout.decode() == beam + "\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_complete_reads_standard_input_as_windows_saves_it(api, reference, encoding):
    done = complete(api.url, *GREEDY, input="Café\r\nau lait\r\n".encode(encoding))
    assert done.stdout.decode() == reference.text("Café\nau lait", 6) + "\n"


def test_complete_keeps_escape_sequences_from_a_terminal(api, reference):
    (escape,) = reference.ids("\x1b")
    ours, theirs = pty.openpty()
    complete(api.url, "a", *GREEDY, "--logit-bias", f'{{"{escape}": 100}}', stdout=theirs)
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        assert terminal.read(100).strip() == rb"\x1b" * 6


def test_complete_fails_with_one_line(api, unanswered_url):
    for done, words in [
        (complete(api.url, input=b"caf\xe9 au lait"), b"save the text as UTF-8"),
        (complete(unanswered_url, "a"), b"Connection refused"),
    ]:
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1
        assert words in line
