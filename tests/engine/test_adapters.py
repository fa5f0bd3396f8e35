"""Many adapters in one engine, each against PEFT."""

import json
import shutil
import threading

import pytest
import torch

from serve_app import LLM, GptjError, RequestError
from serve_app.loading import build_engine, prepare, read_adapter
from serve_app.protocol.messages import merge_outputs
from serve_app.settings.engine import EngineSettings
from tests.support.adapters import KINDS, listed, peft_greedy, save_adapter, save_kinds
from tests.support.engines import ask, drain, load_engine, random_ids, reference, run, run_together
from tests.support.models import TRAINED
from tests.support.ranks import engine_with_followers

pytestmark = pytest.mark.slow

PROMPT = random_ids(40)
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def models(tiny_folder, shelf):
    return save_kinds(reference(tiny_folder), shelf)


@pytest.fixture(scope="module")
def expected(models):
    found = {name: peft_greedy(model, PROMPT, 30) for name, model in models.items()}
    assert len(set(map(tuple, found.values()))) == len(found)
    return found


def all_at_once(engine, names, **options):
    requests = [
        ask(engine, PROMPT, adapter=name, max_tokens=30, **GREEDY, **options) for name in names
    ]
    return [choices[0] for choices in run_together(engine, requests)]


def test_one_batch_has_pefts_logits_for_each(tiny_folder, shelf, models):
    engine = load_engine(tiny_folder, adapters=listed(shelf))
    for model, choice in zip(
        models.values(), all_at_once(engine, models, return_logits=True), strict=True
    ):
        logits = model(torch.tensor([PROMPT + choice.token_ids])).logits[0, len(PROMPT) - 1 : -1]
        torch.testing.assert_close(torch.from_numpy(choice.logits), logits, atol=1e-3, rtol=0)
    assert engine.stats().steps < 60


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("slots", [1, 2, 3])
def test_with_few_slots_few_blocks_and_a_shared_prompt(
    tiny_folder, shelf, expected, slots, overlap
):
    engine = load_engine(
        tiny_folder,
        adapters=listed(shelf),
        max_loaded_adapters=slots,
        kv_cache_tokens=96,
        max_step_tokens=24,
    )
    engine.runner.asynchronous = overlap
    names = [*expected] * 3
    assert [choice.token_ids for choice in all_at_once(engine, names)] == [
        expected[n] for n in names
    ]
    stats = engine.stats()
    assert stats.preemptions and stats.cached_tokens and len(engine.adapters.loaded) == slots


def test_a_request_resumes_on_another_engine(tiny_folder, shelf, expected):
    first, second = (load_engine(tiny_folder, adapters=listed(shelf)) for _ in range(2))
    first.add(request := ask(first, PROMPT, adapter="wide", max_tokens=30, stream=True, **GREEDY))
    begun = drain(first)[:7]
    second.add(request.after(begun))
    assert merge_outputs(begun + drain(second))[0].token_ids == expected["wide"]


@pytest.mark.parametrize(
    "settings", [{"quantize": "int8"}, {"dtype": "bfloat16"}, {"dtype": "float16"}]
)
def test_over_narrower_weights(tiny_folder, shelf, models, settings):
    engine = load_engine(tiny_folder, adapters=listed(shelf), **settings)
    exact = {name: model(torch.tensor([PROMPT])).logits[0] for name, model in models.items()}
    for name, choice in zip(KINDS, all_at_once(engine, KINDS, return_logits=True), strict=True):
        error = (torch.from_numpy(choice.prompt_logits) - exact[name]).norm()
        assert error < 0.1 * (exact[None] - exact[name]).norm()


@pytest.mark.parametrize("kind", ["tensor_parallel", "pipeline_parallel"])
def test_over_two_ranks(tiny_folder, shelf, expected, kind):
    settings = {kind: 2, "adapters": listed(shelf), "max_loaded_adapters": 2}
    with engine_with_followers(tiny_folder, **settings) as (engine, _):
        assert [choice.token_ids for choice in all_at_once(engine, expected)] == [
            *expected.values()
        ]


@pytest.mark.usefixtures("trained_folder")  # Which downloads it.
def test_on_pythia_whose_norms_are_folded(tmp_path):
    from transformers import GPTNeoXForCausalLM

    model = GPTNeoXForCausalLM.from_pretrained(TRAINED, dtype=torch.float32)
    tuned = save_adapter(
        model, tmp_path, size=0.01, r=4, target_modules="all-linear", lora_bias=True
    )
    wanted, base = (one(torch.tensor([PROMPT])).logits[0].log_softmax(1) for one in (tuned, model))
    llm = LLM(TRAINED, adapters=f"mine={tmp_path}", kv_cache_tokens=256)
    [output] = llm.generate(PROMPT, adapter="mine", max_tokens=1, logits=True)
    error = (torch.from_numpy(output.prompt_logits).log_softmax(1) - wanted).norm()
    assert error < 0.01 * (base - wanted).norm()


def test_streams_go_on_during_a_fetch_and_a_failed_one_fails_only_its_requests(
    tiny_folder, shelf, expected
):
    info, parts = prepare(EngineSettings(model=tiny_folder, adapters=listed(shelf)))
    gate = threading.Event()

    def fetch(adapter):
        gate.wait()
        return read_adapter(info, adapter) if adapter.name == "wide" else 1 / 0

    engine = build_engine(info, parts, fetch_adapter=fetch)
    requests = [ask(engine, PROMPT, adapter=name, **GREEDY) for name in ("wide", "narrow", None)]
    for request in requests:
        engine.add(request)
    while not (events := engine.step()):
        pass
    assert events[0].request_id == requests[2].id
    gate.set()
    answers = {event.request_id: event for event in drain(engine)}
    assert answers[requests[0].id].token_ids == expected["wide"][:16]
    assert answers[requests[1].id].error == "division by zero"


def test_a_busy_adapter_cannot_keep_its_slot_for_ever(tiny_folder, shelf, models):
    engine = load_engine(tiny_folder, adapters=listed(shelf), max_loaded_adapters=1)
    busy = {"adapter": "wide", "max_tokens": 5, "ignore_eos": True}
    run(engine, "a", **busy)
    engine.add(ask(engine, "a", **busy))
    engine.add(other := ask(engine, "a", adapter="narrow", max_tokens=1))
    for _ in range(5000):
        engine.add(ask(engine, "a", **busy))
        if any(event.request_id == other.id for event in engine.step()):
            return
    pytest.fail("it never got the slot")


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ({"use_dora": True}, {}, "can only be merged: serve it with lora="),
        ({"modules_to_save": ["ln_f"]}, {}, "ln_f.*can only be merged"),
        ({"target_modules": ["lm_head"]}, {}, "lm_head.*can only be merged"),
        ({"trainable_token_indices": [3]}, {}, "wte.*can only be merged"),
        ({"bias": "all"}, {}, "can only be merged"),
        ({"r": 9}, {"max_adapter_rank": 8}, "has rank 9, but max_adapter_rank is 8"),
    ],
)
def test_refusals_at_the_start(tiny_folder, tmp_path, kind, settings, words):
    save_adapter(reference(tiny_folder), tmp_path, **KINDS["narrow"] | kind)
    with pytest.raises(GptjError, match=words):
        LLM(tiny_folder, adapters=[tmp_path], **settings)


def test_names(tiny_folder, shelf, models, tmp_path):
    odd = shutil.copytree(shelf / "wide", tmp_path / "lr=0.1")
    info, _ = prepare(
        EngineSettings(model=tiny_folder, adapters=[f"{shelf}/wide/", f"a={odd}", odd])
    )
    assert list(info.adapters) == ["wide", "a", "lr=0.1"]
    with pytest.raises(GptjError, match="two are named wide"):
        LLM(tiny_folder, adapters=[shelf / "wide", f"wide={odd}"])


def test_a_folder_is_followed_while_serving(tiny_folder, shelf, expected, tmp_path):
    llm = LLM(tiny_folder, adapters_dir=tmp_path)

    def tokens(name="mine"):
        return llm.generate(PROMPT, adapter=name, max_tokens=30, **GREEDY)[0].token_ids

    for name in ("mine", str(shelf / "wide"), f"../{shelf.name}/wide"):
        with pytest.raises(RequestError, match="is not served"):
            tokens(name)
    for kind in ("wide", "narrow"):
        shutil.copytree(shelf / kind, tmp_path / "mine", dirs_exist_ok=True)
        assert tokens() == expected[kind]
    end = {"eos_token_id": [50256, expected["narrow"][2]]}
    (tmp_path / "mine/generation_config.json").write_text(json.dumps(end))
    assert len(llm.generate(PROMPT, adapter="mine", temperature=0)[0].token_ids) == 3
    (tmp_path / "mine/adapter_model.safetensors").write_bytes(b"half")
    assert tokens() == expected["narrow"]  # The last good version.
    shutil.copytree(tmp_path / "mine", tmp_path / "never_good")
    with pytest.raises(GptjError, match="cannot be served: never_good/adapter_model"):
        tokens("never_good")
    assert tokens(None) == expected[None]
