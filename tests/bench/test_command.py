"""`gptj bench` against our server, and against one that is not ours."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.harness.private_ray import free_port
from serve_app import __version__
from tests.support.commands import gptj, one_line
from tests.support.engines import STORY, load_engine
from tests.support.http import PATIENCE, LocalEngineClient, serving

pytestmark = pytest.mark.slow

SHORT = ["--rate", 60, "--seconds", 0.5, "--html", "page.html", "--json"]


@pytest.fixture(scope="module")
def ours(tiny_folder):
    engine_client = LocalEngineClient(load_engine(tiny_folder, kv_cache_tokens=4096))
    with serving(engine_client, api_key="sesame", served_names="<b>ours</b>") as server:
        yield server
    engine_client.thread.close()


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPTJ_API_KEY", "sesame")


def one_trial(capsys, *arguments):
    ran = gptj(capsys, "bench", *arguments)
    assert ran.code == 0, ran.err
    (trial,) = json.loads(ran.out)["trials"]
    return trial


def test_stated_lengths_fresh_prompts_and_a_page_that_stands_alone(ours, capsys):
    flags = ["--url", ours.url, "--prompt-tokens", 40, "--max-tokens", 3, "--whole", 60]
    trial = one_trial(capsys, *flags, *SHORT)
    assert (trial["prompt_tokens"], trial["new_tokens"], trial["cached_share"]) == (40, 3, 0)
    assert one_trial(capsys, *flags, *SHORT, "--repeat-prompts")["cached_share"] == 32 / 40
    page = Path("page.html").read_text()
    assert "&lt;b&gt;ours" in page and not any(word in page for word in ("src=", "href", "sesame"))
    charts = [ElementTree.fromstring(line) for line in page.splitlines() if line.startswith("<svg")]
    assert [len(chart.findall("circle")) for chart in charts] == [2, 2, 2]


def test_a_users_few_prompts_are_not_repeated(ours, capsys):
    rows = [{"prompt": STORY}, {"messages": [{"role": "user", "content": STORY}]}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trial = one_trial(capsys, "in.jsonl", "--url", f"{ours.url}/v1", "--max-tokens", 2, *SHORT)
    assert trial["prompt_tokens"] > 80 and trial["cached_share"] == 0


def test_another_server_is_sent_every_request_though_it_answers_none_until_the_last(capsys):
    seen = Counter()
    all_sent = threading.Barrier(30, timeout=PATIENCE)

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(404, "<h1>Not found</h1>")

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "ignore_eos" in body:
                return self.answer(400, '{"error": {"message": "Unknown parameter: ignore_eos"}}')
            seen[body["prompt"]] += 1
            if len(seen) > 4:  # The lone ones come first.
                all_sent.wait()
            pieces = [{"text": "a"}, {"text": "b"}, {"text": "", "finish_reason": "stop"}]
            events = [json.dumps({"choices": [piece]}) for piece in pieces]
            return self.answer(200, "".join(f"data:{one}\r\n\r\n" for one in [*events, "[DONE]"]))

        def answer(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Other) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--url", f"http://127.0.0.1:{server.server_port}", "--whole", 60]
        trial = one_trial(capsys, *flags, "--rate", 15, "--seconds", 2, "--json")
        server.shutdown()
    assert (trial["errors"], trial["new_tokens"], trial["requests"]) == ({}, 2, 30)
    assert list(seen.values()) == [1] * 34 and len(list(Path().glob("bench-*.html"))) == 1


def test_each_mistake_gets_one_line(ours, capsys, monkeypatch):
    Path("empty.jsonl").touch()
    Path("mine.html").write_text("mine")
    for arguments, words in [
        (["--url", f"http://127.0.0.1:{free_port()}"], "no usable answer from http://127.0.0.1"),
        (["--url", "localhost"], "must start with http://"),
        (["empty.jsonl", "--url", ours.url], "has no prompts"),
        (["--url", ours.url, "--model", "other"], "404: model: 'other' is not served here"),
        (["--url", ours.url, "--prompt-tokens", 3000], "the limit is 2048"),
        (["--url", ours.url, "--html", "mine.html"], "is not an earlier page"),
    ]:
        assert words in one_line(gptj(capsys, "bench", *arguments))
    monkeypatch.setenv("GPTJ_API_KEY", "wrong")
    for command in ("bench", "status"):
        assert "key is not valid for this server" in one_line(
            gptj(capsys, command, "--url", ours.url)
        )
    nowhere = f"http://127.0.0.1:{free_port()}"
    assert "no usable answer" in one_line(gptj(capsys, "status", "--url", nowhere))


def test_the_version_of_the_command_and_of_the_server(ours, capsys):
    assert gptj(capsys, "--version") == (0, f"gptj-serve {__version__}\n", "")
    screen = gptj(capsys, "status", "--url", ours.url).out
    assert ["Version", __version__] in map(str.split, screen.splitlines())
