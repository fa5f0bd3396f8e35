"""`gptj chat`, on a real terminal. Only one test loads the model in the command's process."""

import json
import os
import pty
import re
import select
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from tests.support.commands import gptj, one_line
from tests.support.http import PATIENCE

GREEDY = ("--temperature", "0", "--max-tokens", "6")
CUT = "The reply was cut short by --max-tokens or by the end of the context."
PROMPT = "\x1b[?2004h> "
"""With the sequence by which readline asks the terminal to mark pasted text."""
CTRL_A, CTRL_C, CTRL_D, UP = "\x01", "\x03", "\x04", "\x1b[A"
# Ctrl-C is a signal only on a controlling terminal, and a shell's background job would ignore it.
LAUNCH = """
import os, signal, sys
os.login_tty(0)
signal.signal(signal.SIGINT, signal.default_int_handler)
from serve_app.cli import main
try:
    main()
finally:
    print("imported:", *sorted({"ray", "torch"} & sys.modules.keys()))
"""


class Terminal:
    def __init__(self, process, descriptor):
        self._process, self._descriptor = process, descriptor

    def press(self, keys):
        os.write(self._descriptor, keys.encode())

    def read(self, until):
        seen = b""
        while until.encode() not in seen:
            assert select.select([self._descriptor], [], [], PATIENCE)[0], seen
            try:
                seen += os.read(self._descriptor, 2**16)
            except OSError:
                pytest.fail(f"the command ended: {seen}")
        return seen.decode(errors="replace")

    def send(self, keys):
        """Types a message, and gives the lines that appear between its echo and the next prompt."""
        self.press(keys + "\r")
        return shown(self.read(PROMPT))

    def leave(self, keys=CTRL_D):
        """Gives the slow packages that the command imported."""
        self.press(keys)
        last = b""
        with suppress(OSError):
            while chunk := os.read(self._descriptor, 2**16):
                last += chunk
        assert self._process.wait(PATIENCE) == 0, last
        return re.fullmatch(r"(?s).*imported:([ a-z]*)\s*", last.decode())[1].split()


def shown(screen):
    return screen.rpartition("\x1b[?2004l\r")[2].removesuffix(PROMPT).split("\r\n")[:-1]


@contextmanager
def chatting(*flags):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", LAUNCH, "chat", *map(str, flags)]
    env = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull, "LC_ALL": "C.UTF-8"}
    with subprocess.Popen(command, stdin=theirs, env=env) as process:
        os.close(theirs)
        try:
            terminal = Terminal(process, ours)
            assert "Ctrl-D" in terminal.read(PROMPT)
            yield terminal
        finally:
            process.kill()
            os.close(ours)


@pytest.fixture
def reply(greedy):
    """Gives transformers' reply to the user's and the assistant's messages, in the plain format."""

    def to(*messages, system="", count=6):
        roles = ["User", "Assistant"] * len(messages)
        lines = [f"{role}: {message}\n" for role, message in zip(roles, messages, strict=False)]
        return greedy(f"{system and system + chr(10) * 2}{''.join(lines)}Assistant:", count).strip()

    return to


@pytest.mark.slow
def test_a_model_in_the_process_converses_without_ray(tiny_folder, reply):
    flags = ("--model", tiny_folder, "--dtype", "float32", "--device", "cpu", *GREEDY)
    with chatting(*flags) as terminal:
        first = reply("Hello")
        assert terminal.send("Hello") == [first, CUT]
        assert terminal.send("And then?") == [reply("Hello", first, "And then?"), CUT]
        assert terminal.leave() == ["torch"]


@pytest.mark.slow
def test_editing_and_commands(server, reply):
    system = "Be brief."
    with chatting("--url", server.url, "--system", system, *GREEDY) as terminal:
        first = reply("Café au lait", system=system)
        assert terminal.send(f"au lait{CTRL_A}Café ") == [first, CUT]
        again = reply("Café au lait", first, "Café au lait", system=system)
        assert again != first
        assert terminal.send(UP) == [again, CUT]

        assert terminal.send("/clear") == ["The conversation starts afresh."]
        assert terminal.send("  ") == []
        assert "/clear starts afresh" in terminal.send("/claer")[0]
        terminal.press("never sent")
        terminal.read("never sent")
        terminal.press(CTRL_C)
        terminal.read(PROMPT)
        two_lines = [reply("one\ntwo", system=system), CUT]
        assert terminal.send("\x1b[200~one\rtwo\x1b[201~") == two_lines
        terminal.send("/clear")
        terminal.press("one\\\r")
        terminal.read(". ")
        assert terminal.send("two") == two_lines
        assert terminal.leave("/exit\r") == []


def test_ctrl_c_stops_a_reply_whose_escape_characters_are_not_obeyed(server, tokenizer):
    (escape,) = tokenizer.encode("\x1b")
    endless = ("--max-tokens", 30000, "--attention-window", 32)
    flags = ("--url", server.url, "--logit-bias", json.dumps({escape: 100}), *endless)
    with chatting(*flags) as terminal:
        before = server.engine_client.stats().generated_tokens
        for _ in range(2):
            terminal.press("Go\r")
            screen = terminal.read(r"\x1b" * 3)
            terminal.press(CTRL_C)
            assert "\x1b" not in screen.partition("\x1b[?2004l")[2]
            terminal.read(PROMPT)
            server.engine_client.wait_until_idle()
        assert server.engine_client.stats().generated_tokens - before < 30000
        terminal.leave()


@pytest.mark.slow
def test_a_full_context_loses_its_oldest_turns_and_keeps_the_system_message(server, reply):
    system = "Be brief."
    a, b, c, too_long = (
        " ".join(x * n) for x, n in zip("abcd", [800, 800, 800, 2040], strict=True)
    )
    with chatting("--url", server.url, "--system", system, *GREEDY) as terminal:
        terminal.send(a)
        second, _ = terminal.send(b)
        assert terminal.send(too_long)[-1].startswith("error: prompt: 20")
        assert terminal.send(c) == [
            "The context is full. Turns forgotten: the oldest 1 of 2.",
            reply(b, second, c, system=system),
            CUT,
        ]
        terminal.leave()


def piped(server, text, *flags):
    command = [sys.executable, "-m", "serve_app", "chat", "--url", server.url, *flags]
    return subprocess.run(
        command, input=text, capture_output=True, text=True, timeout=PATIENCE, check=False
    )


@pytest.mark.slow
def test_piped_input_is_one_message_and_only_the_reply_is_printed(server, reply):
    done = piped(server, "one\n/clear\n", *GREEDY)
    assert (done.returncode, done.stdout) == (0, reply("one\n/clear") + "\n")
    done = piped(server, "\n")
    assert (done.returncode, done.stdout) == (1, "")
    assert "standard input: is empty" in done.stderr


@pytest.mark.slow
def test_a_long_message_gets_the_rest_of_the_context_for_its_reply(server, reply, tokenizer):
    message = " ".join("a" * 2035)
    room = 2048 - len(tokenizer.encode(f"User: {message}\nAssistant:"))
    done = piped(server, message, "--temperature", "0")
    assert (done.stdout, done.stderr) == (reply(message, count=room) + "\n", CUT + "\n")


def test_what_would_fail_every_message_ends_the_command_at_once(server, capsys, monkeypatch):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb"), os.fdopen(theirs) as terminal:
        monkeypatch.setattr(sys, "stdin", terminal)
        assert "pirate" in one_line(
            gptj(capsys, "chat", "--url", server.url, "--adapter", "pirate")
        )
