"""Hidden states, the lens and interventions over HTTP, and the setting that guards them."""

import asyncio
import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

from serve_app import Client
from serve_app.api.access import FROM_HANDLE
from serve_app.api.application import create_app
from serve_app.errors import RequestError
from serve_app.settings.api import DEFAULT_URL, ApiSettings
from tests.support.hooks import hooked, hooked_greedy, hooked_logprobs
from tests.support.http import serving, wait_until

PROMPTS = ["The capital of France is", "Hello there"]
HELLO = [{"role": "user", "content": "Hello"}]
KEY = {"headers": {"Authorization": "Bearer sesame"}}
GREEDY = {"temperature": 0, "max_tokens": 3}
BODIES = {
    "/v1/completions": {"prompt": "a"} | GREEDY,
    "/v1/chat/completions": {"messages": HELLO} | GREEDY,
    "/v1/responses": {"input": "a", "temperature": 0, "max_output_tokens": 3},
    "/v1/embeddings": {"input": "a"},
    "/score": {"text": "a b"},
    "/generate": {"text": "a"} | GREEDY,
    "/": {"inputs": "a", "parameters": {"max_new_tokens": 3}},
    "/generate_stream": {"inputs": "a", "parameters": {"max_new_tokens": 3}},
    "/api/v1/generate": {"prompt": "a", "temperature": 0, "max_length": 3},
    "/api/extra/generate/stream": {"prompt": "a", "temperature": 0, "max_length": 3},
}
READERS = ["/hidden_states", "/lens"]


def post(server, path, interventions, **more):
    body = BODIES.get(path, {"prompt": "a"})
    if "parameters" in body:
        body = body | {"parameters": body["parameters"] | {"interventions": interventions}}
    else:
        body = body | {"interventions": interventions}
    return server.post(path, body, **more)


def content(reply):
    """A reply's body, less its ids, times and cache counts."""
    assert reply.status_code == 200, reply.text
    varying = rb'"(id|created|created_at|completed_at|cached_tokens|seed)":("[^"]*"|\d+)'
    return re.sub(varying, b"", reply.content)


def states_of(api, **body):
    reply = api.post("/hidden_states", body)
    assert reply.headers["content-type"] == "application/octet-stream", reply.text
    return load(reply.content)


@pytest.fixture(scope="module")
def keyed(api):
    with serving(api.engine_client, api_key="sesame") as server:
        yield server


@pytest.mark.parametrize(
    ("asked", "select"),
    [
        ({}, lambda states: states[:, -1:]),
        ({"layers": [2, 0], "positions": "all"}, lambda states: states[[2, 0]]),
        ({"layers": [1], "positions": "mean"}, lambda states: states[[1]].mean(1, keepdim=True)),
        ({"positions": [-1, 0]}, lambda states: states[:, [-1, 0]]),
    ],
)
def test_states_are_a_safetensors_file_of_transformers_values(
    api, reference, tiny_folder, asked, select
):
    states = states_of(api, prompt=PROMPTS, **asked)
    assert states.keys() == {"0", "1"}
    for name, array in states.items():
        wanted = select(hooked(tiny_folder, reference.ids(PROMPTS[int(name)]))[0]).numpy()
        np.testing.assert_allclose(array, wanted, atol=1e-4, strict=True)


def test_each_prompt_may_have_its_own_interventions(api, reference, tiny_folder, joy):
    each = [[{"layer": 1, "set": joy.tolist(), "positions": [2]}], []]
    ids = reference.ids(PROMPTS[0])
    states = states_of(api, prompt=[ids, ids], interventions=each)
    scores = api.ask("/score", context=ids, text=[[7], [7]], interventions=each)["results"]
    for number, own in enumerate(each):
        wanted = hooked(tiny_folder, ids, own)[0][:, -1:]
        np.testing.assert_allclose(states[str(number)], wanted, atol=1e-4)
        wanted = hooked_logprobs(tiny_folder, ids, [7], own)
        assert scores[number]["token_logprobs"] == pytest.approx(wanted, abs=1e-3)


def test_the_lens_is_the_head_on_each_steered_state(api, reference, tiny_folder, joy):
    ids = reference.ids(PROMPTS[0])
    steering = [{"add": "joy", "scale": 2}]
    (lens,) = api.ask("/lens", prompt=PROMPTS[0], top=2, interventions=steering)["results"]
    states = hooked(tiny_folder, ids, [{"layer": 1, "add": joy, "scale": 2}])[0]
    model = reference.model
    wanted = model.lm_head(model.transformer.ln_f(states)).log_softmax(-1).topk(2)
    assert "".join(lens["tokens"]) == PROMPTS[0]
    assert (lens["layers"], lens["positions"]) == ([0, 1, 2], [0, 1, 2, 3, 4])
    assert lens["token_ids"] == wanted.indices.tolist()
    np.testing.assert_allclose(lens["logprobs"], wanted.values, atol=1e-3)
    last = api.ask("/detokenize", tokens=lens["token_ids"][2][4][:1])["prompt"]
    assert lens["top_tokens"][2][4][0] == last


def test_the_references_example_runs(api, capsys):
    page = (Path(__file__).parents[2] / "docs/reference/http.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code.replace(DEFAULT_URL, api.url), {})
    assert capsys.readouterr().out == "(2, 4, 64) (2, 3, 64)\n"


@pytest.mark.slow
def test_the_openai_sdk_lists_a_vector_and_steers_with_it(keyed, reference, tiny_folder, joy):
    import openai

    with openai.OpenAI(base_url=f"{keyed.url}/v1", api_key="sesame", max_retries=0) as sdk:
        (model,) = sdk.models.list()
        assert (model.vectors, model.internals) == ([{"name": "joy", "layer": 1}], False)
        assert (model.num_hidden_layers, model.hidden_size) == (2, 64)
        extra = {"interventions": [{"add": "joy", "scale": -4}], "return_token_ids": True}
        chunks = sdk.completions.create(
            model=model.id, prompt=PROMPTS[0], **GREEDY, stream=True, extra_body=extra
        )
        new = [token for chunk in chunks for token in chunk.choices[0].token_ids]
    ids = reference.ids(PROMPTS[0])
    steering = [{"layer": 1, "add": joy, "scale": -4}]
    assert new == hooked_greedy(tiny_folder, ids, 3, steering) != reference.greedy(ids, 3)


def test_the_routes_tested_here_are_all_that_take_interventions(api):
    paths = api.get("/openapi.json").json()["paths"]
    taking = {path for path, route in paths.items() if "interventions" in json.dumps(route)}
    assert taking - {"/classify"} <= {*BODIES, *READERS}  # This model has no classifier.


@pytest.mark.parametrize("path", BODIES)
def test_with_a_key_a_route_steers_by_name_and_refuses_a_vector(api, keyed, joy, path):
    by_value = [{"layer": 1, "add": joy.tolist(), "scale": 9}]
    steered = content(post(keyed, path, [{"add": "joy", "scale": 9}], **KEY))
    assert steered == content(post(api, path, by_value)) != content(post(api, path, None))
    refused = post(keyed, path, [{"add": "joy"}, *by_value], **KEY)
    assert refused.status_code == 403
    assert re.search("interventions: .*internals=true", refused.text)


@pytest.mark.parametrize("path", READERS)
def test_with_a_key_states_are_refused_before_any_work(keyed, path):
    before = keyed.engine_client.stats().prompt_tokens
    reply = post(keyed, path, None, **KEY)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["param"]) == (403, "internals_off", path[1:])
    assert keyed.engine_client.stats().prompt_tokens == before


def test_with_a_key_the_python_client_is_refused_too(keyed, joy):
    each = [[], [{"layer": 0, "remove": joy}]]
    with Client(keyed.url, api_key="sesame") as client:
        for field, call in [
            ("hidden_states", lambda: client.hidden_states("a")),
            ("hidden_states", lambda: client.generate("a", hidden_states=True)),
            ("hidden_states", lambda: client.chat(HELLO, hidden_states=[0])),
            ("lens", lambda: client.lens("a")),
            ("logits", lambda: client.generate("a", logits=True)),
            ("interventions", lambda: client.score(["a b", "a b"], interventions=each)),
            ("interventions", lambda: list(client.stream("a", interventions=each[1]))),
        ]:
            with pytest.raises(RequestError, match=f"^{field}: .*internals=true"):
                call()


OUTWARD = {"client": ("203.0.113.7", 50000), "server": ("192.0.2.1", 8000)}


@pytest.mark.parametrize(
    ("settings", "caller", "status"),
    [
        ({}, {}, 403),
        ({"allow_anonymous": True}, OUTWARD, 403),
        ({"api_key": "sesame", "internals": True}, OUTWARD, 200),
        ({"internals": False}, {FROM_HANDLE: True}, 200),
    ],
    ids=["local", "open", "offered", "handle"],
)
@pytest.mark.slow
def test_a_server_on_an_outward_address_needs_the_setting(api, settings, caller, status):
    """The application is called in this process, so the addresses are only data."""
    app = create_app(api.engine_client, ApiSettings(**settings).listening(on_loopback_alone=False))

    async def ask(method, path):
        inbox, outbox = asyncio.Queue(), asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": b'{"prompt": "a"}'})
        headers = [(b"authorization", b"Bearer sesame")]
        scope = {"type": "http", "method": method, "path": path, "headers": headers}
        await app(scope | caller, inbox.get, outbox.put)
        return outbox.get_nowait()["status"], outbox.get_nowait()["body"]

    async def check():
        (model,) = json.loads((await ask("GET", "/v1/models"))[1])["data"]
        assert model["internals"] is (status == 200)
        assert [(await ask("POST", path))[0] for path in READERS] == [status] * 2

    asyncio.run(check())


@pytest.mark.parametrize("path", READERS)
@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"prompt": None}, "prompt: is required"),
        ({"prompt": ["a"] * 257}, "prompt: must have 1 to 256 items"),
        ({"layers": [3]}, "layers: a layer must be from 0 to 2, not 3"),
        ({"layer": 1}, "layer: is not a supported field; did you mean layers?"),
        ({"positions": [1]}, "positions: position 1 is out of range"),
        ({"positions": "first"}, "positions: must be 'last'"),
        ({"temperature": 0.5}, "temperature: is not a supported field"),
        ({"stream": True}, "stream: "),
        ({"interventions": [{"add": "grief"}]}, "interventions: item 0: add: 'grief' is not a"),
        ({"interventions": [{"layer": 0, "add": [1]}]}, "interventions: item 0: add has width 1"),
        (
            {"interventions": [{"layer": 0, "set": [np.nan] * 64}]},
            "interventions: item 0: set has a number that is not finite",
        ),
        ({"interventions": [[], []]}, "interventions: must have one for each of the 1 inputs"),
        ({"interventions": [{"layer": 0, "add": [3e38] * 64, "scale": 9}]}, "interventions: "),
    ],
)
def test_a_fault_is_named(api, path, body, start):
    reply = api.post(path, {"prompt": "a"} | body)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith(start)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/api/v1/generate"])
def test_a_generating_route_says_where_its_states_are(api, path):
    reply = api.post(path, BODIES[path] | {"hidden_states": [1]})
    assert reply.status_code in (400, 422)
    assert re.search("hidden_states: .* to /hidden_states", reply.text)


def test_too_large_a_reply_is_refused_before_any_work(api):
    before = api.engine_client.stats().prompt_tokens
    error = api.post("/lens", {"prompt": [[1] * 2048] * 35, "top": 20}).json()["error"]
    assert re.match("lens: .* at most 67108864 numbers", error["message"])
    assert api.engine_client.stats().prompt_tokens == before


def test_no_vector_reaches_the_log(api, caplog):
    caplog.set_level(logging.DEBUG)
    for width in (64, 63):
        steering = [{"layer": 0, "add": [0.8765625] * width}]
        post(api, "/v1/completions", steering, headers={"X-Request-ID": f"width{width}"})
    wait_until(lambda: "200 id=width64" in caplog.text and "400 id=width63" in caplog.text)
    assert "8765625" not in caplog.text
