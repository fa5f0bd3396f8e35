import json
import subprocess
import sys

import jsonschema
import pytest
import requests

import serve_app
from serve_app.protocol.options import Options
from tests.support.http import PATIENCE


def test_models_lists_the_model_and_its_soft_prompts(api):
    (model,) = api.get("/v1/models").json()["data"]
    assert model["id"] == api.engine_client.engine.info.name
    assert model["soft_prompts"] == [{"name": "pirate", "task": 0, "tokens": 5}]
    assert model["supported_tasks"] == ["generate", "embed"]
    assert api.get(f"/v1/models/{model['id']}").json() == model
    assert api.choice("a", model=model["id"], max_tokens=0)["finish_reason"] == "length"


def test_an_unknown_model_is_404(api):
    for reply in api.get("/v1/models/gpt-4"), api.post("/v1/completions", {"model": "gpt-4"}):
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "model_not_found")


def test_the_tokenizer_routes_as_the_harness_calls_them(api, reference):
    end, text = api.get("/tokenizer_info").json()["eos_token"], "Où est 東京? 😀"
    assert api.ask("/tokenize", prompt=end, add_special_tokens=False)["tokens"] == [50256]
    assert api.ask("/tokenize", prompt="", add_special_tokens=False)["tokens"] == []
    assert api.ask("/tokenize", prompt=text)["tokens"] == reference.ids(text)
    assert api.ask("/detokenize", tokens=reference.ids(text)) == {"prompt": text}


@pytest.mark.parametrize("tokens", [[50400], "a", [35496] * 70000], ids=["id", "type", "size"])
def test_detokenize_refuses(api, tokens):
    reply = api.post("/detokenize", {"tokens": tokens})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tokens")


def test_wrong_routes_say_where_to_go(api):
    absent, method = api.post("/v1/moderations", {}), api.get("/v1/completions")
    assert absent.status_code == 404
    assert "see /docs" in absent.json()["error"]["message"]
    assert (method.status_code, method.headers["Allow"]) == (405, "POST")


@pytest.mark.parametrize("path", ["/health", "/v1/models"])
def test_a_get_route_answers_head_and_says_so(api, path):
    assert requests.head(api.url + path, timeout=PATIENCE).status_code == 200
    assert api.post(path).headers["Allow"] == "GET, HEAD"


def test_a_wrong_method_gets_the_error_of_its_paths_dialect(api):
    tgi, kobold = api.get("/generate_stream"), api.get("/api/v1/generate")
    assert (tgi.status_code, tgi.json()["error_type"]) == (405, "validation")
    assert (kobold.status_code, list(kobold.json())) == (405, ["detail"])


def test_status_has_the_release(api):
    assert api.get("/status").json()["version"] == serve_app.__version__


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_may_be_a_file_as_windows_saves_it(api, encoding):
    data = json.dumps({"text": "café", "max_tokens": 0}, ensure_ascii=False).encode(encoding)
    assert api.post("/generate", data=data).json() == {"completion": "café"}


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "stop": "x"}, "200"),
        ("/v1/completions", {"num_beams": 2, "max_tokens": 2, "logit_bias": {"5": 1}}, "200"),
        ("/v1/completions", {"n": 17}, "4XX"),
        ("/generate", {"text": "a", "generate_tokens_limit": 2}, "200"),
        ("/generate", {"prompt": "a", "seed": None}, "200"),
        ("/generate", {"text": "a", "prompt": "a"}, "4XX"),
        ("/score", {"text": ["a"], "soft_prompt": 0}, "200"),
        ("/lens", {"prompt": "a", "layers": [0], "interventions": [{"add": "joy"}]}, "200"),
        ("/lens", {"prompt": "a", "top": 0}, "4XX"),
        ("/tokenize", {"prompt": "a"}, "200"),
        ("/detokenize", {"tokens": [1]}, "200"),
    ],
)
def test_openapi_describes_real_requests_and_replies(api, path, body, status):
    document = api.get("/openapi.json").json()
    route = document["paths"][path]["post"]

    def fits(value, part):
        schema = part["content"]["application/json"]["schema"]
        schema = {**schema, "components": document["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    assert fits(body, route["requestBody"]) is (status == "200")
    assert fits(api.post(path, body).json(), route["responses"][status])
    assert not fits([], route["responses"][status])


def test_openapi_documents_every_option(api):
    body = api.get("/openapi.json").json()["paths"]["/v1/completions"]["post"]["requestBody"]
    fields = body["content"]["application/json"]["schema"]["properties"]
    for name, option in Options.model_fields.items():
        assert fields[name]["description"] == option.description
    assert api.get("/docs").ok


@pytest.mark.parametrize(
    "code", ["import serve_app.api.application", "from serve_app import Client"]
)
def test_neither_torch_nor_ray_is_loaded(code):
    code += "; import sys; print(sorted({'torch', 'ray', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
