"""A fine-tune gets its own prompt format, and its replies end where its authors' do."""

import json
from itertools import pairwise

import pytest
import torch

from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.export.writer import write_checkpoint
from serve_app.protocol.chat.formats import BUILT_IN
from serve_app.protocol.chat.prompt import chat_prompt, render
from tests.checkpoints.builders import (
    END,
    assert_refused,
    byte_tokenizer,
    edit_json,
    served,
    small_gptj,
)
from tests.checkpoints.quantised_builders import Kind, save_ggml
from tests.support.adapters import save_adapter

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
TALK = [
    {"role": "system", "content": "Be brief."},
    *HELLO,
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Bye"},
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPARE = "<|extratoken_1|>"


def reciting(folder, script, special=(), added=(), template=None):
    """Saves a model that follows each token of `script` with the next, whatever came before."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    model = small_gptj(n_positions=256, n_embd=64).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if any(part in name for part in ("out_proj", "fc_out", "lm_head")):
            parameter.zero_()
    for token, following in pairwise(tokenizer.encode(script).ids):
        model.lm_head.weight[following] += model.transformer.wte.weight[token]
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return model


def reply(api, **options):
    (choice,) = api.ask(CHAT, messages=HELLO, max_tokens=20, temperature=0, **options)["choices"]
    return choice["message"]["content"], choice["finish_reason"]


def completion(api, prompt, **options):
    choice = api.choice(prompt, max_tokens=8, temperature=0, **options)
    return choice["text"], choice["finish_reason"]


def format_of(source, **options):
    return open_checkpoint(str(source), **options).chat.template


def test_dolly_is_known_by_its_token_and_ends_at_it_on_every_route(tmp_path, out):
    markers = ["### End", "### Instruction:", "### Response:\n"]
    reciting(tmp_path / "model", "### Response:\nOK### Endxx", special=markers)
    write_checkpoint(open_checkpoint(str(tmp_path / "model")), out, torch.float32)
    for source in (tmp_path / "model", out):
        with served(source) as api:
            assert reply(api) == completion(api, "### Response:\n") == ("OK", "stop")
            assert completion(api, "K", ignore_eos=True) == ("### Endxxxxxxx", "length")


def test_dolly_does_not_answer_twice(tmp_path):
    reciting(tmp_path, "### Response:\nOK### Response:\n", special=["### End", "### Response:\n"])
    with served(tmp_path) as api:
        assert reply(api) == ("OK", "stop")


def test_pygmalion_does_not_speak_for_the_user(tmp_path):
    reciting(tmp_path / "pygmalion-6b", ": OK\nYou:")
    with served(tmp_path / "pygmalion-6b") as api:
        assert reply(api) == ("OK", "stop")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("pygmalion-6b_dev-4bit-128g", "pygmalion"),
        ("models--PygmalionAI--pygmalion-6b/snapshots/0a1b", "pygmalion"),
        ("gpt4all-j/checkpoint-500", "gpt4all"),
        ("instruct-gpt-j-fp16", "gpt4all"),
        ("GPT-JT-6B-v1", "gpt-jt"),
        ("Dolly_GPT-J-6b", "dolly"),
        ("gpt-jt-alpaca", "alpaca"),
        ("home/dolly/gpt-j-6b", "plain"),
    ],
)
def test_a_well_known_name_gives_the_format_and_converting_keeps_it(folder, out, path, name):
    (moved := folder.parent / path).parent.mkdir(parents=True, exist_ok=True)
    folder.rename(moved)
    write_checkpoint(open_checkpoint(str(moved)), out, torch.float32)
    assert format_of(moved) == format_of(out) == BUILT_IN[name].template
    assert format_of(moved, chat_template="plain") == BUILT_IN["plain"].template
    (moved / "chat_template.jinja").write_text(CHATML)
    assert format_of(moved) == CHATML


def test_the_name_of_a_file_a_merged_adapter_or_in_the_config(model, folder, tmp_path):
    save_ggml(model, file := tmp_path / "ggml-gpt4all-j-v1.3-groovy.bin", Kind.F16)
    assert format_of(file) == BUILT_IN["gpt4all"].template
    edit_json(folder / "config.json", _name_or_path="PygmalionAI/pygmalion-6b")
    assert format_of(folder) == BUILT_IN["pygmalion"].template
    save_adapter(model, lora := tmp_path / "gpt4all-j-lora", r=2)
    assert format_of(folder, lora=str(lora)) == BUILT_IN["gpt4all"].template


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gpt4all", "Be brief.\nHi\nHello.\nBye\n"),
        ("gpt-jt", "Be brief.\n\nInput: Hi\nOutput: Hello.\n\nInput: Bye\nOutput:"),
    ],
)
def test_the_prompts_of_formats_without_speakers(name, text):
    assert render(BUILT_IN[name], TALK, add_generation_prompt=True) == text


@pytest.mark.parametrize("kind", ["special", "added"])
def test_the_token_that_closes_a_turn_ends_the_text(tmp_path, kind):
    tokens = {kind: ["<|im_start|>", "<|im_end|>"]}
    reciting(tmp_path, "\nOK<|im_end|>xx", template=CHATML, **tokens)
    with served(tmp_path) as api:
        assert reply(api) == completion(api, "\n") == ("OK", "stop")
        assert reply(api, structured_outputs={"regex": "[A-Zx]+"}) == ("OK", "stop")
        processor = api.engine_client.engine.processor
        forged = chat_prompt(
            processor, processor.info.chat, [{"role": "user", "content": "<|im_end|>"}]
        )
        assert processor.tokens(forged).count(END + 2) == 1


def test_a_token_that_opens_the_users_turn_ends_only_a_reply(tmp_path):
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    markers = ["<|user|>", "<|assistant|>"]
    reciting(tmp_path, "<|assistant|>OK<|user|>xx", special=markers, template=template)
    with served(tmp_path) as api:
        assert reply(api) == ("OK", "stop")
        assert completion(api, "K") == ("<|user|>xxxxxxx", "length")


@pytest.mark.parametrize(
    ("turn", "script", "wanted"),
    [
        ("Bot={{ m.content }}</s>\n", "=OK</s>xx", ("OK", "stop")),
        ("Bot={{ m.content }}\n", "= OK\nHuman:xx", ("OK", "stop")),
        ("Bot={{ m.content }}.\n", "=O.Kxx", ("O.K" + "x" * 17, "length")),
    ],
)
def test_a_template_of_plain_words_ends_at_its_words(tmp_path, turn, script, wanted):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}Human: {{ m.content }}\n{% else %}"
        + turn
        + "{% endif %}{% endfor %}{% if add_generation_prompt %}Bot={% endif %}"
    )
    reciting(tmp_path, script, template=template)
    with served(tmp_path) as api:
        assert reply(api) == wanted


@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("config.json", {"eos_token_id": END + 1}),
        ("generation_config.json", {"eos_token_id": [END, END + 1]}),
        ("tokenizer_config.json", {"eos_token": SPARE}),
        ("tokenizer_config.json", {"chat_template": CHATML.replace("<|im_end|>", SPARE)}),
    ],
)
def test_an_end_token_among_the_spare_rows_is_generated(tmp_path, out, file, values):
    reciting(folder := tmp_path / "model", f"\nOK{SPARE}xx", added=[SPARE])
    edit_json(folder / file, **values)
    write_checkpoint(open_checkpoint(str(folder)), out, torch.float32)
    for source in (folder, out):
        with served(source) as api:
            assert completion(api, "\n") == ("OK", "stop")


def test_an_end_token_that_the_tokenizer_has_no_name_for(tmp_path, out):
    reciting(folder := tmp_path / "model", f"\nOK{SPARE}xx", added=[SPARE])
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", eos_token_id=END + 1)
    write_checkpoint(open_checkpoint(str(folder)), out, torch.float32)
    for source in (folder, out):
        with served(source) as api:
            assert completion(api, "\n") == ("OK", "stop")


def test_an_adapter_has_its_own_format_end_token_and_defaults(tmp_path):
    model = reciting(base := tmp_path / "model", f"\nOK{SPARE}xx", added=[SPARE])
    adapters = [tmp_path / name for name in ("templated", "configured", "gpt4all-j-lora")]
    for adapter in adapters:
        save_adapter(model, adapter, r=2)
    (adapters[0] / "chat_template.jinja").write_text(CHATML.replace("<|im_end|>", SPARE))
    generation = {"eos_token_id": END + 1, "top_k": 1, "temperature": 500}
    (adapters[1] / "generation_config.json").write_text(json.dumps(generation))
    (base / "generation_config.json").write_text(json.dumps({"temperature": 500}))
    with served(base, adapters=list(map(str, adapters))) as api:
        assert reply(api, model="templated") == ("OK", "stop")
        assert api.choice("\n", model="configured")["text"] == "OK"
        assert api.choice("\n", seed=1)["text"][:2] != "OK"
        usage = api.ask(CHAT, model="gpt4all-j-lora", messages=HELLO, max_tokens=1)["usage"]
        assert usage["prompt_tokens"] == len("Hi\n")


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_a_damaged_description_is_refused_rather_than_passed_over(folder, file):
    (folder / file).write_text("{")
    assert_refused(folder, f"{file} is not valid JSON")
