import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from serve_app.engine.decoding.detokenizer import Detokenizer
from serve_app.protocol.tokenizer import Tokenizer
from tests.support.engines import ask


def pieces(engine, tokens, prompt="Hi", **options):
    request = ask(engine, prompt, max_tokens=len(tokens), **options)
    reader = Detokenizer(request, engine.processor.tokenizer, [50256])
    state, texts = reader.start(), []
    while not state.finish_reason:
        state, text = reader.read(state, tokens[state.tokens])
        texts.append(text)
    return texts, state.finish_reason


fragments = st.lists(st.sampled_from(["a", "b", " ", "?", "\n", "🦩", "鬱", "é"]), min_size=1)


@given(fragments.map("".join), st.lists(fragments.map(lambda f: "".join(f[:3])), max_size=1))
def test_the_pieces_join_to_the_text_before_the_stop(tiny, text, stop):
    texts, reason = pieces(tiny, tiny.processor.tokenizer.encode(text), stop=stop)
    stopped = bool(stop) and stop[0] in text
    assert "".join(texts) == (text.partition(stop[0])[0] if stop else text)
    assert reason == ("stop" if stopped else "length")


def test_the_earliest_of_several_stops_wins(tiny):
    tokens = tiny.processor.tokenizer.encode("one wonderful day")
    assert pieces(tiny, tokens, stop=["ful", "onder"]) == (["one", " w"], "stop")


def test_a_possible_stop_is_held_and_then_released(tiny):
    tokens = tiny.processor.tokenizer.encode("go to bed now")
    assert pieces(tiny, tokens, stop=" to be!")[0] == ["go", "", " to bed", " now"]


def test_a_stop_within_min_tokens_does_not_count(tiny):
    tokens = tiny.processor.tokenizer.encode("a. b. c.")
    assert "".join(pieces(tiny, tokens, stop=".", min_tokens=2)[0]) == "a. b"


def test_characters_split_at_either_end(tiny):
    encode = tiny.processor.tokenizer.encode
    *start, last = encode("🦩")
    assert "".join(pieces(tiny, [last, *encode("!")], prompt=start)[0]) == "🦩!"
    assert "".join(pieces(tiny, encode("no"), prompt=start)[0]) == "no"
    assert "".join(pieces(tiny, [*encode("cut"), *start])[0]) == "cut"


def test_every_token_is_spelt_as_the_tokenizer_library_does(tiny):
    library = tokenizers.Tokenizer.from_str(tiny.info.tokenizer_json)
    tokens = [[token] for token in range(50400)]
    ours = tiny.processor.tokenizer
    assert list(map(ours.decode, tokens)) == library.decode_batch(tokens, skip_special_tokens=False)
    assert len(set(map(ours.label, range(50400)))) == 50400


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_a_sentencepiece_style_tokenizer_keeps_its_spaces(byte_fallback):
    names = ["▁", "a", "▁a", "<0xC3>", "<0xA9>"]
    model = tokenizers.models.BPE({n: i for i, n in enumerate(names)}, [("▁", "a")])
    library, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    steps = [decoders.Metaspace(), *([decoders.ByteFallback()] if byte_fallback else [])]
    library.decoder = decoders.Sequence([*steps, decoders.Fuse()])
    library.add_tokens(["<added>"])
    ours = Tokenizer(library.to_str(), 8)
    assert ours.decode([2, 1, 5, 2]) == " aa<added> a"
    assert ours.decode([3, 4]) == ("é" if byte_fallback else "<0xC3><0xA9>")
    assert ours.padding_rows == [6, 7]
