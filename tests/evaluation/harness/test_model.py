"""`HarnessLM`, on an `LLM` and on a `Client`, against the harness's own `--model hf`."""

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from serve_app import LLM, Client, GptjError
from serve_app.evaluation.harness import HarnessLM
from serve_app.loading import build_engine, prepare
from serve_app.settings.engine import EngineSettings
from tests.support.engines import STORY
from tests.support.http import LocalEngineClient, serving

pytestmark = pytest.mark.slow

PROMPTS = [*STORY.strip().split(". "), "Très bon ☕", "a ", STORY]


@pytest.fixture(scope="module")
def theirs(folder):
    return HFLM(str(folder), device="cpu", dtype="float32")


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, device="cpu", kv_cache_tokens=2048) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(folder):
    settings = EngineSettings(model=str(folder), device="cpu", kv_cache_tokens=2048)
    engine_client = LocalEngineClient(build_engine(*prepare(settings)))
    with serving(engine_client) as api, Client(api.url) as client:
        yield client
    engine_client.thread.close()


@pytest.fixture(params=["llm", "client"])
def ours(request):
    return HarnessLM(request.getfixturevalue(request.param))


def ask(model, kind, arguments):
    return getattr(model, kind)([Instance(kind, {}, one, 0) for one in arguments])


def test_loglikelihood(ours, theirs):
    greedy = ask(theirs, "generate_until", [(one, {"max_gen_toks": 1}) for one in PROMPTS])
    pairs = [
        *((one, text) for one, text in zip(PROMPTS, greedy, strict=True) if text[:1] == " "),
        *((PROMPTS[0], answer) for answer in (" the", " a", "?", " the", " the long way ☕")),
        ("", PROMPTS[0]),
        ("", "<|endoftext|>Rain"),
        ("It was ", "the end"),
        ("It was\n\n", "the end"),
        (STORY, " the"),
        (STORY, " the end of it"),
        *(("#" * size, "@@") for size in (62, 63, 64)),
        ("Rain", "@" * 64),
    ]
    wanted, found = (ask(model, "loglikelihood", pairs) for model in (theirs, ours))
    assert [one[0] for one in found] == pytest.approx([one[0] for one in wanted], abs=2e-3)
    assert [one[1] for one in found] == [one[1] for one in wanted]
    assert {one[1] for one in wanted} == {False, True}


def test_loglikelihood_rolling(ours, theirs):
    texts = [(text,) for text in ("", "a", STORY * 2, *("#" * size for size in (64, 65, 128)))]
    wanted = ask(theirs, "loglikelihood_rolling", texts)
    assert ask(ours, "loglikelihood_rolling", texts) == pytest.approx(wanted, abs=5e-3)


def test_a_shorter_max_length(llm, folder):
    models = HarnessLM(llm, max_length=20), HFLM(str(folder), device="cpu", max_length=20)
    found, wanted = (ask(model, "loglikelihood_rolling", [(STORY,)]) for model in models)
    assert found == pytest.approx(wanted, abs=5e-3)


def test_generate_until(ours, theirs):
    arguments = [
        (prompt, {"max_gen_toks": 16} | given)
        for prompt in PROMPTS
        for given in (
            {"until": []},
            {"until": ["e", " t", "\n\n", "<|endoftext|>"], "do_sample": False, "temperature": 0.7},
            {"until": "a", "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        )
    ]
    arguments += [(PROMPTS[0], {"max_new_tokens": 6, "num_beams": 3})]
    arguments += [(PROMPTS[1], {"max_tokens": 6, "temperature": 2.0, "top_k": 1})]
    wanted = ask(theirs, "generate_until", arguments)
    for found, text in zip(ask(ours, "generate_until", arguments), wanted, strict=True):
        # We leave out a last character whose bytes are incomplete, and transformers replaces it.
        assert text in (found, f"{found}\ufffd")
    assert wanted[0:-2:3] != wanted[1:-2:3]


def test_repeats_are_sampled_apart_among_transformers_fifty_tokens(llm):
    hot = {"do_sample": True, "temperature": 100.0, "max_gen_toks": 1}
    for given, counts in [(hot, range(10, 51)), (hot | {"top_k": 0}, range(51, 201))]:
        assert len(set(ask(HarnessLM(llm), "generate_until", [("a", given)] * 200))) in counts


def test_the_chat_template(llm, client, theirs):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The answer is"}]
    for messages, invite in [(chat[:1], True), (chat, False)]:
        wanted = theirs.apply_chat_template(messages, invite)
        assert HarnessLM(llm).apply_chat_template(messages, invite) == wanted
    with pytest.raises(GptjError, match="needs an LLM"):
        HarnessLM(client).apply_chat_template(chat)


@pytest.mark.parametrize(
    ("kind", "arguments", "words"),
    [
        ("generate_until", ("a", {"penalty_alpha": 0.6}), "penalty_alpha: is not among"),
        ("generate_until", ("a", {"max_gen_toks": 64}), "max_gen_toks: is 64"),
        ("generate_until", ("a", {"max_gen_toks": 2, "do_sample": True, "num_beams": 2}), "beams"),
        ("loglikelihood", ("a", "@" * 65), "has 65 tokens"),
        ("loglikelihood", ("a", ""), "has 0 tokens"),
    ],
)
def test_a_request_that_cannot_be_answered_is_refused(llm, kind, arguments, words):
    with pytest.raises(GptjError, match=words):
        ask(HarnessLM(llm), kind, [arguments])


def test_bad_arguments_are_refused(llm):
    for model, arguments, words in [
        ("my-model", {}, "must be an LLM or a Client"),
        (llm, {"max_length": 65}, "from 1 to 64"),
        (llm, {"batch_size": 8}, "batch_size: is not an option"),
    ]:
        with pytest.raises(GptjError, match=words):
            HarnessLM(model, **arguments)
