"""The tests that every way into the Python interface must pass, against transformers.

A subclass of `InterfaceSuite` supplies two fixtures. `model` is an `LLM` or a `Client` of
`tiny_folder` in float32, or `Awaited` around an async one. `running` is a function that returns
how many requests its engines have.
"""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

from serve_app import Completion, Lens, RequestError, Score
from serve_app.protocol.messages import TokenScore
from tests.support.engines import reference, reference_greedy, reference_logits
from tests.support.heads import weighted_mean
from tests.support.hooks import hooked, hooked_greedy, hooked_logprobs, random_vectors
from tests.support.http import ENDLESS, wait_until

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 5}
NUDGE = {"layer": 1, "add": [1.0] * 64}
LAMP = {
    "type": "function",
    "function": {
        "name": "lamp",
        "parameters": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}},
            "required": ["on"],
            "additionalProperties": False,
        },
    },
}


class Awaited:
    """Gives an `AsyncLLM` or an `AsyncClient` blocking methods, on an event loop of its own."""

    def __init__(self, model):
        self.model = model
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def start(self, awaitable):
        async def wait():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), self._loop)

    def __getattr__(self, name):
        method = getattr(self.model, name)

        def pieces(*arguments, **options):
            stream = method(*arguments, **options)  # It is dropped, and never closed.
            while piece := self.start(anext(stream, None)).result():
                yield piece

        def whole(*arguments, **options):
            return self.start(method(*arguments, **options)).result()

        return pieces if name.startswith("stream") else whole

    def __enter__(self):
        self.start(self.model.__aenter__()).result()
        return self

    def __exit__(self, *failure):
        self.start(self.model.__aexit__(*failure)).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


@cache
def tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def greedy_text(folder, prompt, count):
    ids = reference_greedy(folder, tokenizer(folder).encode(prompt), count)
    return tokenizer(folder).decode(ids, clean_up_tokenization_spaces=False)


class InterfaceSuite:
    def test_choices_come_in_the_order_of_prompts(self, model, tiny_folder):
        found = model.generate(["Hello there", np.array([3, 4]), range(7, 9)], n=2, **GREEDY)
        assert {type(choice) for choice in found} == {Completion}
        assert [(one.prompt_index, one.index) for one in found] == list(np.ndindex(3, 2))
        assert found[1].text == greedy_text(tiny_folder, "Hello there", 5)
        assert found[3].token_ids == reference_greedy(tiny_folder, [3, 4], 5)
        assert (found[5].finish_reason, found[5].logprobs, found[5].logits) == (
            "length",
            None,
            None,
        )

    def test_a_stream_joins_to_the_whole(self, model):
        options = {"seed": 1, "max_tokens": 10, "ignore_eos": True, "logprobs": 0, "n": 2}
        pieces = list(model.stream(["a", "b"], **options))
        for whole in model.generate(["a", "b"], **options):
            own = [
                p for p in pieces if (p.prompt_index, p.index) == (whole.prompt_index, whole.index)
            ]
            assert "".join(piece.text for piece in own) == whole.text
            assert [score.token for piece in own for score in piece.logprobs] == whole.token_ids
            assert [piece.finish_reason for piece in own if piece.finish_reason] == ["length"]

    @pytest.mark.parametrize("method", ["generate", "stream"])
    def test_logprobs_and_logits(self, model, tiny_folder, method):
        asked = {"logprobs": 2, "prompt_logprobs": True, "logits": True, "stream_interval": 2}
        [found] = getattr(model, method)([7, 8, 9], max_tokens=2, seed=0, **asked)
        expected = reference_logits(tiny_folder, [7, 8, 9, *found.token_ids])
        np.testing.assert_allclose(found.prompt_logits, expected[:3], atol=1e-4)
        np.testing.assert_allclose(found.logits, expected[2:4], atol=1e-4)
        assert found.logits.dtype == np.float32 and found.logits.flags.writeable
        scores = found.prompt_logprobs + found.logprobs
        assert [score.token for score in scores] == [8, 9, *found.token_ids]
        for score, row in zip(scores, expected.log_softmax(-1), strict=False):
            best = row.topk(2)
            pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
            top = tuple((token, pytest.approx(logprob, abs=1e-4)) for token, logprob in pairs)
            assert type(score) is TokenScore
            assert score[1:] == (pytest.approx(row[score.token].item(), abs=1e-4), top)

    def test_beams_have_scores(self, model):
        first, second = model.generate("a", n=2, num_beams=2, max_tokens=2)
        assert 0 > first.score >= second.score

    def test_scores(self, model, tiny_folder):
        one, two = model.score([[5, 6], " there"], context=[3, 4])
        rows = reference_logits(tiny_folder, [3, 4, 5, 6]).log_softmax(-1)
        wanted = [rows[1, 5].item(), rows[2, 6].item()]
        assert type(one) is Score and one.token_logprobs == pytest.approx(wanted, abs=1e-4)
        assert two.tokens == [" there"]

    def test_pairs(self, model, tiny_folder):
        pairs = [([3, 4], [5]), ([9], [5]), ([3, 4], [6, 7]), ([3, 4], [8]), ([3, 4], [6, 8])] * 2
        contexts, texts = zip(*pairs, strict=True)
        for (context, text), score in zip(pairs, model.score(texts, contexts), strict=True):
            wanted = hooked_logprobs(tiny_folder, context, text)
            assert score.token_logprobs == pytest.approx(wanted, abs=1e-4)
        best = reference_greedy(tiny_folder, tokenizer(tiny_folder).encode("Hello"), 1)
        found = model.score([best, best, " you"], ["Hello", "", "Hello"])
        assert [score.is_greedy for score in found] == [True, False, False]

    def test_hidden_states(self, model, tiny_folder):
        ids = [5, 6, 7, 8]
        change = [{"layer": 1, "set": random_vectors(2, 64), "positions": [-1, 1]}]
        plain, changed = hooked(tiny_folder, ids)[0], hooked(tiny_folder, ids, change)[0]
        for found, wanted in [
            (model.hidden_states(ids), [plain[:, -1:]]),
            (model.hidden_states(ids, range(2), "mean"), [plain[:2].mean(1, keepdim=True)]),
            (model.hidden_states(ids, [2, 0], [-1, 0, 3]), [plain[[2, 0]][:, [3, 0, 3]]]),
            (
                model.hidden_states([ids, ids], positions="all", interventions=[change, []]),
                [changed, plain],
            ),
        ]:
            np.testing.assert_allclose(found, np.array(wanted), atol=1e-4, strict=True)
            assert found[0].flags.writeable

    def test_each_prompt_is_steered_by_its_own_interventions(self, model, tiny_folder):
        learnt = torch.tensor(random_vectors(64), dtype=torch.bfloat16, requires_grad=True)
        each = [
            [{"layer": 1, "add": learnt, "scale": 4}],
            [{"layer": 0, "set": random_vectors(2, 64).tolist(), "positions": [-1, 4]}],
            [{"layer": 2, "remove": random_vectors(1, 64), "scale": 9.0}, NUDGE],
        ]
        found = model.generate([[5, 6, 7]] * 3, interventions=each, hidden_states=[2, 1], **GREEDY)
        for choice, own in zip(found, each, strict=True):
            assert choice.token_ids == hooked_greedy(tiny_folder, [5, 6, 7], 5, own)
            states = hooked(tiny_folder, [5, 6, 7, *choice.token_ids], own, 3)[0]
            np.testing.assert_allclose(choice.hidden_states, states[[2, 1], 2:-1], atol=1e-3)
        pieces = model.stream([5, 6, 7], interventions=each[0], **GREEDY)
        assert "".join(piece.text for piece in pieces) == found[0].text
        [reply] = model.chat(HELLO, interventions=each[:1], **GREEDY)
        prompt = tokenizer(tiny_folder).encode("User: Hello\nAssistant:")
        assert reply.token_ids == hooked_greedy(tiny_folder, prompt, 5, each[0])

    def test_a_causal_trace_is_one_call(self, model, tiny_folder):
        context, text = [5, 6, 7], [8, 9]
        [clean] = model.hidden_states(context + text, positions="all")
        noise = {"layer": 0, "add": random_vectors(2, 64), "positions": [0, 1]}
        each = [
            [noise, {"layer": layer, "set": clean[layer, position], "positions": [position]}]
            for layer, position in np.ndindex(3, 4)
        ]
        each.append([noise, {"layer": 1, "set": clean[1, ::-1].copy(), "positions": range(5)}])
        found = model.score([text] * len(each), context, interventions=each)
        for score, own in zip(found, each, strict=True):
            wanted = hooked_logprobs(tiny_folder, context, text, own)
            assert score.token_logprobs == pytest.approx(wanted, abs=1e-4)

    def test_the_lens(self, model, tiny_folder):
        whole = reference(tiny_folder)
        states = hooked(tiny_folder, tokenizer(tiny_folder).encode("Hello there you"), [NUDGE])[0]
        best = whole.lm_head(whole.transformer.ln_f(states)).log_softmax(-1).topk(2)
        [lens] = model.lens("Hello there you", top=2, interventions=[NUDGE])
        assert type(lens) is Lens and lens.tokens == ["Hello", " there", " you"]
        np.testing.assert_array_equal(lens.token_ids, best.indices.numpy(), strict=True)
        np.testing.assert_allclose(lens.logprobs, best.values, atol=1e-4)
        assert lens.top_tokens[2][0][1] == tokenizer(tiny_folder).decode(best.indices[2, 0, 1])
        [part] = model.lens("Hello there you", 2, [2], "last", interventions=[NUDGE])
        assert (part.layers, part.positions) == ([2], [2])
        assert part.top_tokens == [[lens.top_tokens[2][2]]]

    def test_embeddings(self, model, tiny_folder):
        vectors = model.embed(torch.tensor([[3, 4, 5], [6, 7, 8]]))
        wanted = [
            weighted_mean(reference(tiny_folder).transformer, ids) for ids in [[3, 4, 5], [6, 7, 8]]
        ]
        assert vectors.dtype == np.float32
        np.testing.assert_allclose(vectors, wanted, atol=1e-4)
        ends = [{"layer": 2, "set": random_vectors(64)}]
        wanted = reference(tiny_folder).transformer.ln_f(torch.tensor(ends[0]["set"]))
        [found] = model.embed("a b", interventions=ends, normalize=False)
        np.testing.assert_allclose(found, wanted, atol=1e-4)
        assert model.embed([], dimensions=3).shape == (0, 3)

    def test_a_chat_continues_its_rendered_messages(self, model, tiny_folder):
        other = [{"role": "user", "content": "Bye"}]
        hello, bye = model.chat([HELLO, other], **GREEDY)
        assert hello.text == greedy_text(tiny_folder, "User: Hello\nAssistant:", 5).strip()
        assert (bye.prompt_index, bye.text) == (1, model.chat(other, **GREEDY)[0].text)
        assert "".join(piece.text for piece in model.stream_chat(HELLO, **GREEDY)) == hello.text

    def test_a_chat_calls_a_tool(self, model):
        asked = {"tools": [LAMP], "tool_choice": "required", "seed": 0}
        [reply] = model.chat(HELLO, **asked)
        [call] = reply.tool_calls
        assert (reply.text, reply.finish_reason, call.name) == ("", "tool_calls", "lamp")
        assert json.loads(call.arguments) in ({"on": True}, {"on": False})
        parts = [part for piece in model.stream_chat(HELLO, **asked) for part in piece.tool_calls]
        assert "".join(part.arguments for part in parts) == call.arguments

    @pytest.mark.parametrize(
        ("method", "inputs", "options", "field", "words"),
        [
            ("generate", "a", {"top_p": 2}, "top_p", "must be at most 1"),
            ("stream", "a", {"temprature": 1}, "temprature", "did you mean temperature"),
            ("generate", "a", {"echo": True}, "echo", "is not an option"),
            ("generate", ["a", None], {}, "prompts", "not NoneType"),
            ("generate", [[1], [10**6]], {}, "prompt", r"token ids run .* \(at index 1\)"),
            ("generate", "a", {"adapter": "none"}, "adapter", "is not served"),
            (
                "generate",
                "a",
                {"structured_outputs": {"regex": "("}},
                "structured_outputs",
                "unclosed",
            ),
            ("chat", "Hello", {}, "messages", "must be a list"),
            ("score", "", {}, "text", "is empty"),
            ("score", "a", {"temperature": 1}, "temperature", "is not an option"),
            ("score", ["a", "b"], {"context": ["a"]}, "context", "each of the 2 inputs, not 1"),
            ("hidden_states", "a", {"layers": [3]}, "layers", "from 0 to 2, not 3"),
            ("lens", ["a b", "a"], {"positions": [1]}, "positions", r"position 1 .* index 1\)"),
            ("stream", "a", {"hidden_states": True}, "hidden_states", "cannot be streamed"),
            (
                "generate",
                ["a", "b"],
                {"interventions": [[], [NUDGE, {"layer": 0, "add": np.full(64, 1e39)}]]},
                "interventions",
                r"item 1: add has a number that is not finite in float32 \(at index 1\)",
            ),
            (
                "generate",
                "a",
                {"interventions": [{"layer": 0, "add": np.full(64, 1e38), "scale": 1e38}]},
                "interventions",
                "finite",
            ),
            ("embed", "a", {"dimensions": 65}, "dimensions", "at most 64"),
            ("classify", "a", {}, "model", "has no head"),
        ],
    )
    def test_refusals(self, model, method, inputs, options, field, words):
        with pytest.raises(RequestError, match=words) as refusal:
            list(getattr(model, method)(inputs, **options))
        assert refusal.value.field == field

    def test_a_list_past_a_servers_limits(self, model):
        prompts = [[token] for token in range(300)]
        found = model.generate(prompts, max_tokens=0, n=4, prompt_logprobs=True)
        assert [(one.prompt_index, one.index) for one in found] == list(np.ndindex(300, 4))
        vectors = model.embed(prompts * 7)
        np.testing.assert_allclose(vectors[-300:], vectors[:300], atol=1e-5)
        assert len(np.unique(vectors[:300], axis=0)) == 300
        with pytest.raises(RequestError, match=r"at index 300\)"):
            model.generate([*prompts, [-1]], max_tokens=0)
        assert model.generate([]) == []

    def test_concurrent_calls_get_their_own_results(self, model):
        def text(seed):
            return model.generate("Hello", seed=seed, max_tokens=4)[0].text

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(text, range(8))) == list(map(text, range(8)))

    def test_a_call_from_inside_an_event_loop(self, model):
        async def cell():
            return model.generate("Hello", **GREEDY), list(model.stream("Hello", **GREEDY))

        [whole], pieces = asyncio.run(cell())
        assert whole.text == "".join(piece.text for piece in pieces)

    # In the next two tests, endless requests that begin together would also end together. So the
    # number that are running falls by one only if one is aborted.

    def test_a_dropped_stream_is_aborted(self, model, running):
        streams = [model.stream(prompt, **ENDLESS) for prompt in "ab"]
        assert all(map(next, streams))
        for left in (2, 1):
            wait_until(lambda left=left: running() == left)
            streams.pop()
        wait_until(lambda: running() == 0)

    def test_a_cancelled_task_is_aborted_and_its_neighbour_is_not(self, model, running):
        if not isinstance(model, Awaited):
            pytest.skip("a blocking call has no task to cancel")

        async def two_at_once():
            return [asyncio.create_task(model.model.generate(p, **ENDLESS)) for p in "ab"]

        async def cancel(task):
            assert task.cancel()

        tasks = model.start(two_at_once()).result()
        for left in (2, 1):
            wait_until(lambda left=left: running() == left)
            model.start(cancel(tasks.pop())).result()
        wait_until(lambda: running() == 0)
