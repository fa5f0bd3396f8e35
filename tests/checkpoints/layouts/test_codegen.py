"""CodeGen, against transformers' CodeGenForCausalLM."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, CodeGenConfig, CodeGenForCausalLM, GPTJForCausalLM

from serve_app import LLM
from serve_app.cli.convert import convert
from serve_app.errors import CheckpointError
from tests.checkpoints.builders import END, IDS, ROWS, edit_json, save
from tests.support.adapters import save_adapter

SHAPES = {"350M": (1024, 16, 32), "2B": (2560, 32, 64), "6B": (4096, 16, 64), "16B": (6144, 24, 64)}
"""Each release's width, heads and rotary size."""


def codegen(width=64, heads=8, rotary=4, **more):
    shape = {"n_embd": width, "n_head": heads, "rotary_dim": rotary, "n_layer": 2}
    shape |= {"vocab_size": ROWS, "bos_token_id": END, "eos_token_id": END} | more
    with torch.device("meta"):
        model = CodeGenForCausalLM(CodeGenConfig(**shape))
    model = model.to_empty(device="cpu").eval().requires_grad_(False)
    model.init_weights()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter) / 10)
        else:
            parameter.normal_(std=1 if "wte" in name else parameter.shape[1] ** -0.5)
    return model


def our_logits(folder, adapter=None, **settings):
    llm = LLM(folder, **{"dtype": "float32", "kv_cache_tokens": 64} | settings)
    return llm.generate(IDS[0], max_tokens=0, logits=True, adapter=adapter)[0].prompt_logits


@pytest.mark.slow
@pytest.mark.parametrize("size", SHAPES)
def test_the_logits_at_each_releases_shape(tmp_path, size):
    """One layer, with a narrow MLP, since that part is GPT-J's as it stands."""
    model = codegen(*SHAPES[size], n_layer=1, n_inner=256)
    wanted = model(IDS).logits[0]
    folder = save(model, tmp_path)
    np.testing.assert_allclose(our_logits(folder), wanted, atol=1e-4)
    if size == "2B":  # Its heads of 80 are no power of two.
        for settings in ({"dtype": "bfloat16"}, {"quantize": "int8", "kv_dtype": "int8"}):
            np.testing.assert_allclose(our_logits(folder, **settings), wanted, atol=0.15)


def test_converted_it_is_a_gptj_and_takes_the_same_adapters(tmp_path):
    model = codegen()
    folder = save(model, tmp_path / "model")
    convert(str(folder), tmp_path / "gptj")
    converted = GPTJForCausalLM.from_pretrained(tmp_path / "gptj").requires_grad_(False)
    np.testing.assert_allclose(converted(IDS).logits, model(IDS).logits, atol=1e-4)
    lora = tmp_path / "lora"
    wanted = save_adapter(model, lora, target_modules=["qkv_proj", "fc_in"])(IDS).logits[0]
    np.testing.assert_allclose(our_logits(folder, lora=lora), wanted, atol=1e-4)
    for source in (folder, tmp_path / "gptj"):
        np.testing.assert_allclose(our_logits(source, "lora", adapters=lora), wanted, atol=1e-4)


@pytest.mark.slow
def test_its_tokens_for_whitespace_and_its_old_files(tmp_path):
    model = codegen(vocab_size=51200, bos_token_id=1, eos_token_id=50256)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    runs = [" " * n for n in range(31, 1, -1)] + ["\t" * n for n in range(9, 1, -1)]
    tokenizer.add_tokens(runs)
    model.lm_head.bias[tokenizer.convert_tokens_to_ids(" " * 8)] = 50
    folder = tmp_path / "model"
    for saved in (model.config, tokenizer):
        saved.save_pretrained(folder)
    mask = torch.ones(1, 1, 16, 16, dtype=torch.uint8).tril()
    state = model.state_dict() | {"transformer.h.0.attn.causal_mask": mask}
    torch.save(state, folder / "pytorch_model.bin")
    convert(str(folder), tmp_path / "gptj")
    code = "def f():\n    if x:\n\t\t\treturn 1\n"
    for llm in (LLM(source, kv_cache_tokens=64) for source in (folder, tmp_path / "gptj")):
        options = {"max_tokens": 2, "skip_special_tokens": True, "prompt_logprobs": True}
        (found,) = llm.generate(code, **options)
        assert [score.token for score in found.prompt_logprobs] == tokenizer.encode(code)[1:]
        assert found.text == " " * 16


def test_codegen2_is_refused(tmp_path):
    folder = save(codegen(), tmp_path)
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_codegen.X"})
    with pytest.raises(CheckpointError, match="CodeGen2"):
        LLM(folder)
