import pytest

from serve_app.errors import RequestError
from tests.support.engines import (
    STORY,
    ask,
    choices,
    drain,
    load_engine,
    random_ids,
    reference_generate,
    run,
)

pytestmark = pytest.mark.slow

END = 0


def reference_beams(folder, ids, end_bias, **options):
    count, shortest = options.pop("max_tokens"), options.pop("min_tokens", 0)
    result = reference_generate(
        folder,
        ids,
        max_new_tokens=count,
        min_new_tokens=shortest,
        num_return_sequences=options.pop("n"),
        sequence_bias={(END,): end_bias},
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    outputs = [row[len(ids) :].tolist() for row in result.sequences]
    outputs = [row[: row.index(END) + 1] if END in row else row for row in outputs]
    # Rounding is in the summed log-probability, which the length penalty then scales.
    scales = [len(row) ** -options.get("length_penalty", 1) for row in outputs]
    scores = zip(result.sequences_scores.tolist(), scales, strict=True)
    return outputs, [pytest.approx(score, abs=5e-3 * scale) for score, scale in scores]


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"early_stopping": True},
        {"early_stopping": "never", "length_penalty": 2.0},
        {"length_penalty": 0.0},
        {"length_penalty": -0.5, "min_tokens": 6},
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
    ],
)
def test_beams_equal_transformers(trained, trained_folder, extra):
    """A bias towards the end token makes beams end at different times."""
    ids = trained.processor.tokenizer.encode("The doctor waved her lamp, and")
    options = {"num_beams": 3, "n": 3, "max_tokens": 12, **extra}
    found = run(trained, ids, logit_bias={END: 8.5}, **options)
    outputs, scores = reference_beams(trained_folder, ids, 8.5, **options)
    assert [choice.token_ids for choice in found] == outputs
    assert [choice.beam_score for choice in found] == scores
    reasons = ["stop" if output[-1] == END else "length" for output in outputs]
    assert [choice.finish_reason for choice in found] == reasons
    assert ("stop" in reasons) == (extra.get("early_stopping") != "never")


def test_beams_beside_other_requests_and_after_preemption(trained_folder):
    engine = load_engine(trained_folder, kv_cache_tokens=192, max_step_tokens=32)
    ids = engine.processor.tokenizer.encode(STORY)[:40]
    options = {"num_beams": 4, "n": 2, "max_tokens": 20}
    older = [
        ask(engine, random_ids(30 + 50 * n, n), max_tokens=30, ignore_eos=True) for n in range(2)
    ]
    beams = ask(engine, ids, priority=1, **options)
    for request in (older[0], beams):
        engine.add(request)
    for _ in range(8):
        assert not engine.step()
    engine.add(older[1])
    found = choices(drain(engine), beams)
    assert engine.stats().preemptions > 0
    outputs, scores = reference_beams(trained_folder, ids, 0.0, **options)
    assert [choice.token_ids for choice in found] == outputs
    assert [choice.beam_score for choice in found] == scores


def test_four_beams_over_a_long_prompt_share_its_blocks(tiny):
    tiny.add(ask(tiny, random_ids(1900, seed=4), num_beams=4, max_tokens=128, min_tokens=128))
    peak = 0
    while tiny.busy:
        tiny.step()
        peak = max(peak, tiny.stats().kv_blocks_used)
    one_sequence = (1900 + 128) / 16
    assert one_sequence <= peak < 1.3 * one_sequence


def test_a_stop_string_ends_a_beam(trained):
    found = run(trained, "The river rose all night, and", num_beams=3, n=3, stop=[".", ","])
    assert any(choice.finish_reason == "stop" for choice in found)
    assert not any(mark in choice.text for choice in found for mark in ".,")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2, "stream": True}, "stream: cannot be combined with num_beams"),
        ({"best_of": 2, "stream": True}, "stream: cannot be combined with best_of"),
        ({"num_beams": 2, "n": 3}, "n: must be at most num_beams"),
        ({"num_beams": 17}, "num_beams: must be at most 16"),
        ({"prefix_lm": True, "attention_window": 32}, "prefix_lm: cannot be combined"),
    ],
)
def test_impossible_combinations_say_so(tiny, options, message):
    with pytest.raises(RequestError, match=message):
        ask(tiny, "Hello", **options)
