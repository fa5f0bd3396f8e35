"""Nothing that a fine-tune was saved with is lost, in serving or in converting."""

import json

import pytest
import tokenizers
import torch
from safetensors.torch import load_file

from serve_app import LLM, Client, GptjError
from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.export.writer import write_checkpoint
from tests.checkpoints.builders import (
    END,
    IDS,
    assert_refused,
    assert_same_logits,
    byte_tokenizer,
    edit_json,
    edit_tensors,
    served,
)
from tests.support.engines import reference_greedy

CHAT = "/v1/chat/completions"
PROMPT = IDS[0].tolist()
NO_SPARE_ROWS = {"suppress_tokens": list(range(END + 2, 272))}


def renamed(folder, rename, extra=()):
    saved = load_file(folder / "model.safetensors")
    tensors = {rename(name): tensor.clone() for name, tensor in saved.items()}
    tensors |= {name: torch.ones(2) for name in extra}
    edit_tensors(folder / "model.safetensors", dict.fromkeys(saved) | tensors)


@pytest.mark.parametrize(
    "prefix",
    ["_orig_mod.", "module.", "module._orig_mod.", "model.", "pretrained_model.", "base_model."],
)
def test_a_wrappers_prefix_and_heads(folder, expected, out, caplog, prefix):
    heads = ["v_head.0.weight", "frozen_head.transformer.wte.weight", prefix + "score.weight"]
    renamed(
        folder, lambda name: prefix + name.replace("h.1.", "h.1._checkpoint_wrapped_module."), heads
    )
    assert_same_logits(folder, expected, out)
    assert "Leaving out" in caplog.text and "v_head" in caplog.text


def test_two_models_in_one_file(folder):
    edit_tensors(folder / "model.safetensors", {"module.lm_head.bias": torch.ones(272)})
    assert_refused(folder, "two models")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("beams", [1, 3])
def test_every_end_token_ends_a_generation(folder, out, file, beams):
    options = {"temperature": 0, "num_beams": beams, "max_tokens": 12, "length_penalty": 0}
    [free] = LLM(folder).generate(PROMPT, **options)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    edit_json(folder / file, eos_token_id=[END, free.token_ids[3]])
    write_checkpoint(open_checkpoint(str(folder)), out, torch.float32)
    theirs = {"num_beams": beams, **NO_SPARE_ROWS} | ({"length_penalty": 0} if beams > 1 else {})
    wanted = reference_greedy(folder, PROMPT, 12, **theirs)
    assert len(wanted) < 12 and reference_greedy(out, PROMPT, 12, **theirs) == wanted
    for source in (folder, out):
        llm = LLM(source)
        [output] = llm.generate(PROMPT, **options)
        assert (output.token_ids, output.finish_reason) == (wanted, "stop")
        assert len(llm.generate(PROMPT, **options, min_tokens=9)[0].token_ids) > 9


def test_generation_defaults_fill_in_what_a_request_leaves_out(folder):
    theirs = {"temperature": 0.3, "top_k": 5, "repetition_penalty": 1.4}
    edit_json(folder / "generation_config.json", do_sample=True, top_p=1.0, **theirs)
    plain = LLM(folder, generation_defaults=False)

    def text(**options):
        return plain.generate("a", seed=1, **options)[0].text

    assert LLM(folder).generate("a", seed=1)[0].text == text(**theirs) != text()
    with served(folder) as api:
        line = "generation_config.json: temperature=0.3, top_k=5, repetition_penalty=1.4)"
        assert api.engine_client.engine.info.describe().endswith(line)
        assert api.choice("a", seed=1)["text"] == text(**theirs)
        own = api.choice("a", seed=1, temperature=1, top_k=0)["text"]
        assert own == text(repetition_penalty=1.4)
        # This route's own default is a top_k of 50.
        hot = {"temperature": 50, "seed": 1, "max_tokens": 16}
        expected = plain.generate("a", **theirs | hot)[0].text
        assert api.ask("/generate", prompt="a", **hot)["output"] == "a" + expected


def test_greedy_generation_defaults_give_the_text_of_transformers_on_every_route(folder):
    theirs = {"do_sample": False, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    edit_json(folder / "generation_config.json", **theirs)
    tokenizer = byte_tokenizer()
    talk = "User: a\nAssistant:"
    wanted = reference_greedy(folder, tokenizer.encode(talk).ids, 24, **NO_SPARE_ROWS)
    text = tokenizer.decode(wanted)
    assert LLM(folder).generate(talk, max_tokens=24)[0].token_ids == wanted
    with served(folder) as api:
        assert api.choice(talk, max_tokens=24)["text"] == text
        chat = api.ask(CHAT, messages=[{"role": "user", "content": "a"}], max_tokens=24)
        assert chat["choices"][0]["message"]["content"] == text.strip()
        tgi = api.ask("/generate", inputs=talk, parameters={"max_new_tokens": 24})
        assert tgi["generated_text"] == text
        assert Client(api.url).generate(talk, max_tokens=24)[0].text == text
        kobold = api.ask("/api/v1/generate", prompt=talk, max_length=24, rep_pen_slope=0)
        assert kobold["results"][0]["text"] == text


def test_a_bad_generation_config_is_refused(folder):
    edit_json(folder / "generation_config.json", top_p=7)
    with pytest.raises(GptjError, match=r"generation_config\.json, top_p: must be at most 1"):
        LLM(folder)
    assert LLM(folder, generation_defaults=False).generate("a")
    (folder / "generation_config.json").write_text('{"eos_token_id": [256, 7],}')
    assert_refused(folder, "generation_config.json is not valid JSON")


def test_converting_keeps_the_settings_and_drops_truncation_and_padding(folder, out):
    from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

    source = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|endoftext|>"
    )
    source.add_special_tokens({"pad_token": "[PAD]", "additional_special_tokens": ["### End"]})
    source.add_tokens(["Zoë"])
    source.chat_template = "{% for m in messages %}é{{ m.content }}\r\n### End{% endfor %}"
    source.save_pretrained(folder)
    inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    inner.enable_truncation(8)
    inner.enable_padding(length=32)
    inner.save(str(folder / "tokenizer.json"))
    edit_json(folder / "generation_config.json", do_sample=True, top_p=0.5, no_repeat_ngram_size=3)

    write_checkpoint(open_checkpoint(str(folder)), out, torch.float32)
    converted, talk = AutoTokenizer.from_pretrained(out), [{"role": "user", "content": "Zoë [PAD]"}]
    assert converted.apply_chat_template(talk) == source.apply_chat_template(talk)
    assert set(converted.all_special_tokens) == set(source.all_special_tokens)
    assert converted.pad_token_id == source.pad_token_id
    assert (
        len(tokenizers.Tokenizer.from_file(str(out / "tokenizer.json")).encode("a" * 20).ids) == 20
    )
    kept = GenerationConfig.from_pretrained(out)
    assert (kept.top_p, kept.no_repeat_ngram_size) == (0.5, 3)
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == END
