"""The checks of interventions and of what reads hidden states, stored vectors, and `internals`."""

import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from serve_app import LLM, Client
from serve_app.checkpoints.identity import identify
from serve_app.checkpoints.vectors import load_vectors
from serve_app.errors import CheckpointError, RequestError
from serve_app.interface.arguments import model_call
from serve_app.protocol.arrays import packed_array
from serve_app.protocol.calls.plan import Plan
from serve_app.protocol.options import Options
from serve_app.settings.api import ApiSettings
from serve_app.settings.engine import EngineSettings
from tests.support.engines import load_engine
from tests.support.hooks import hooked, random_vectors
from tests.support.http import LocalEngineClient, serving

JOY, CALM = random_vectors(2, 32)
ONES = [1.0] * 32


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    np.save(folder / "joy.1.npy", JOY.astype(np.float64))
    tensors = {"calm.v2.0": torch.tensor(CALM[None]).bfloat16(), "nothing.2": torch.zeros(32)}
    safetensors.torch.save_file(tensors, folder / "more.safetensors")
    (folder / ".DS_Store").touch()
    return folder


@pytest.fixture(scope="module")
def engine(narrow_folder, vectors):
    return load_engine(narrow_folder, dtype="float32", kv_cache_tokens=512, vectors=vectors)


def request_with(engine, *interventions):
    options = Options(interventions=list(interventions), max_tokens=2)
    return engine.processor.request([5, 6, 7], options)


@pytest.mark.parametrize(
    ("item", "words"),
    [
        ("joy", "must be a mapping"),
        ({"layer": 1}, "exactly one of add, set and remove"),
        ({"layer": 1, "add": ONES, "set": ONES}, "exactly one of"),
        ({"add": "joy", "position": [0]}, "'position' is unknown; did you mean positions"),
        ({"add": ONES}, "layer is required"),
        ({"add": ONES, "layer": 3}, "from 0 to 2, not 3"),
        ({"add": "joy", "layer": -1}, "from 0 to 2, not -1"),
        ({"add": "joy", "layer": True}, "from 0 to 2, not True"),
        ({"add": "rage"}, "'rage' is not a stored vector; there are: joy, calm.v2, nothing"),
        ({"add": ONES[1:], "layer": 0}, "add has width 31, but the model's width is 32"),
        ({"add": [], "layer": 0}, r"has shape \[0\]"),
        ({"add": np.ones((1, 1, 32)), "layer": 0}, r"has shape \[1, 1, 32\]"),
        ({"add": [ONES, ONES[1:]], "layer": 0}, "rows of different lengths"),
        ({"add": ["1"] * 32, "layer": 0}, "must be a list of numbers"),
        ({"add": [1, *[True] * 31], "layer": 0}, "must be a list of numbers"),
        ({"add": torch.ones(32, dtype=torch.complex64), "layer": 0}, "must be a list of numbers"),
        ({"add": {"shape": [32], "float32": "AAAA"}, "layer": 0}, "fills its `shape`"),
        ({"set": [float("nan")] * 32, "layer": 0}, "set has a number that is not finite"),
        ({"set": [1e39] * 32, "layer": 0}, "not finite in float32"),
        ({"set": [10**400] * 32, "layer": 0}, "not finite in float32"),
        ({"add": "joy", "scale": float("nan")}, "scale must be finite"),
        ({"add": "joy", "scale": 1e39}, "scale must be finite in float32"),
        ({"add": "joy", "scale": "4"}, "scale must be a number"),
        ({"remove": "nothing"}, "remove has a vector of zeros"),
        ({"remove": [1e-50] * 32, "layer": 0}, "remove has a vector of zeros"),
        ({"add": [ONES] * 2, "layer": 0}, "has 2 rows, so positions must list as many, not 0"),
        ({"add": "joy", "positions": []}, "positions must be a list of whole numbers"),
        ({"add": "joy", "positions": [-4]}, "position -4 is out of range"),
        ({"add": "joy", "positions": [0, 5]}, "position 5 .* run from -3 to 4"),
        ({"add": "joy", "positions": [2, -1]}, "the same token"),
    ],
)
def test_a_bad_intervention_is_named(engine, item, words):
    with pytest.raises(RequestError, match=f"^interventions: item 1: .*{words}"):
        request_with(engine, {"add": "joy"}, item)


@pytest.mark.parametrize(
    ("item", "count", "words"),
    [
        ({"add": "joy"}, 257, "has 257 items; the limit is 256"),
        ({"add": "joy", "positions": list(range(300))}, 256, "at most 65536 positions"),
    ],
)
def test_the_limits_of_one_prompt(engine, item, count, words):
    with pytest.raises(RequestError, match=words):
        request_with(engine, *[item] * count)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["joy", "", ONES]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.fixed_dictionaries({"shape": inner, "float32": inner})
    ),
    max_leaves=3,
)


@pytest.mark.slow
@given(st.dictionaries(st.sampled_from(["layer", "add", "scale", "positions"]), JSON, max_size=2))
def test_any_json_is_taken_or_refused_by_name(engine, values):
    try:
        [change] = request_with(engine, {"layer": 1, "add": ONES} | values).changes
    except RequestError as refusal:
        assert refusal.field == "interventions"
    else:
        assert change.vectors.shape[1:] == (32,) and np.isfinite(change.vectors).all()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_direction_of_any_size_gets_length_one(engine, size):
    [change] = request_with(engine, {"layer": 0, "remove": packed_array(JOY * size)}).changes
    np.testing.assert_allclose(change.vectors[0], JOY / np.linalg.norm(JOY), rtol=1e-5)


def test_a_request_carries_its_vectors_once(engine):
    matrix = random_vectors(5, 32)
    request = request_with(engine, {"layer": 0, "add": matrix, "positions": [0, 1, 2, 3, 4]})
    assert pickle.dumps(request).count(matrix.tobytes()) == 1


def test_a_call_keeps_its_own_copy_of_a_vector(engine):
    vector = torch.ones(32)
    call = model_call("generate", "a", {"interventions": [{"layer": 0, "add": vector}]})
    vector += 1
    [request] = Plan(engine.processor, call).requests()
    assert request.changes[0].vectors.tolist() == [ONES]


@pytest.mark.parametrize(
    ("method", "options", "words"),
    [
        ("hidden_states", {"layers": []}, "layers: must list at least one layer"),
        ("hidden_states", {"layers": [1, 1]}, "layers: .* none of them twice"),
        ("hidden_states", {"positions": []}, "positions: must not be empty"),
        ("hidden_states", {"positions": "first"}, "positions: must be 'last', 'all' or 'mean'"),
        ("hidden_states", {"temperature": 0}, "temperature: is not an option"),
        ("lens", {"positions": "mean"}, "positions: must be 'last' or 'all'"),
        ("lens", {"top": 21}, "top: must be at most 20"),
        ("generate", {"hidden_states": [3]}, "hidden_states: a layer must be from 0 to 2"),
        ("generate", {"hidden_states": True, "num_beams": 2}, "hidden_states: .* num_beams"),
        ("generate", {"hidden_states": True, "max_tokens": 0}, "hidden_states: .* is 0"),
        ("generate", {"interventions": {"add": "joy"}}, "interventions: must be a list"),
        ("generate", {"interventions": [[], []]}, "interventions: must have one for each"),
    ],
)
def test_a_bad_argument_is_named(engine, method, options, words):
    with pytest.raises(RequestError, match=f"^{words}"):
        list(Plan(engine.processor, model_call(method, "a", options)).requests())


@pytest.mark.slow
def test_stored_vectors_apply_at_their_own_layers(narrow_folder, vectors):
    named = [{"add": "joy", "scale": -3}, {"remove": "calm.v2"}, {"add": "joy", "layer": 2}]
    by_value = [
        {"layer": 1, "add": JOY, "scale": -3},
        {"layer": 0, "remove": torch.tensor(CALM).bfloat16()},
        {"layer": 2, "add": JOY},
    ]
    with LLM(narrow_folder, device="cpu", kv_cache_tokens=512, vectors=vectors) as llm:
        [found] = llm.hidden_states([5, 6], positions="all", interventions=named)
    np.testing.assert_allclose(found, hooked(narrow_folder, [5, 6], by_value)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "array", "words"),
    [
        ("joy.npy", JOY, "must be called NAME.LAYER"),
        ("joy.3.npy", JOY, "is for layer 3, but the last is 2"),
        ("joy.1.npy", JOY[1:], r"has shape \[31\], but this model needs \[32\]"),
        ("joy.1.npy", np.full(32, 1e39), "not finite in float32"),
        ("joy.1.npy", np.arange(32), "holds int64"),
        ("joy.1.npy", np.array([{}]), "allow_pickle"),
        ("joy.1.pt", JOY, "must be NAME.LAYER.npy"),
        ("joy.safetensors", JOY, ""),
        ("zest.2.npy", JOY, "the second vector called zest"),
    ],
)
def test_a_bad_file_of_vectors_is_named(engine, tmp_path, name, array, words):
    np.save(tmp_path / "zest.1.npy", JOY)
    with (tmp_path / name).open("wb") as file:
        np.save(file, array)
    with pytest.raises(CheckpointError, match=f"{name}.*{words}"):
        load_vectors(str(tmp_path), engine.processor.info.config)


def test_a_changed_vector_changes_the_models_identity(tmp_path):
    identities = []
    for vector in (JOY, CALM):
        np.save(tmp_path / "joy.1.npy", vector)
        identities.append(identify(EngineSettings(vectors=tmp_path / "joy.1.npy")))
    assert identities[0] != identities[1]


@pytest.mark.parametrize(
    ("settings", "on_loopback_alone", "offered"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"api_key": "sesame"}, True, False),
        ({"api_key_file": "keys"}, True, False),
        ({"allow_anonymous": True}, True, False),
        ({"allowed_hosts": "gptj.example.com"}, True, False),
        ({"cors_origins": "*"}, True, False),
        ({"internals": False}, True, False),
        ({"internals": True, "api_key": "sesame"}, False, True),
    ],
)
def test_which_servers_offer_internals(settings, on_loopback_alone, offered):
    decided = ApiSettings(**settings).listening(on_loopback_alone=on_loopback_alone)
    assert decided.internals is offered


@pytest.mark.slow
def test_a_server_with_a_key_takes_stored_vectors_and_refuses_internals(narrow_folder, vectors):
    engine_client = LocalEngineClient(
        load_engine(narrow_folder, kv_cache_tokens=512, vectors=vectors)
    )
    by_value = [{"layer": 1, "add": JOY}]
    with serving(engine_client, api_key="sesame") as api:
        client = Client(api.url, api_key="sesame")
        for field, refused in [
            ("hidden_states", lambda: client.hidden_states("a")),
            ("hidden_states", lambda: client.generate("a", hidden_states=True)),
            ("lens", lambda: client.lens("a")),
            ("logits", lambda: client.generate("a", logits=True)),
            ("interventions", lambda: client.embed("a", interventions=by_value)),
            ("interventions", lambda: client.score(["a", "b"], interventions=[[], by_value])),
        ]:
            with pytest.raises(RequestError, match=f"^{field}: .*internals=true"):
                refused()
        assert engine_client.stats().prompt_tokens == 0
        named = client.score("a", interventions=[{"add": "joy"}])
    with serving(engine_client, api_key="sesame", internals=True) as api:
        assert Client(api.url, api_key="sesame").score("a", interventions=by_value) == named
    engine_client.thread.close()
