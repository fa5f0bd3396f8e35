import copy
import gc
import weakref

import pytest
import torch
import transformers

from serve_app import LLM, GptjError
from serve_app.checkpoints import rounded
from tests.checkpoints.builders import byte_tokenizer, save
from tests.support.adapters import save_adapter
from tests.support.edits import IDS, assert_scores_as, edited, random_edits, small_model

pytestmark = pytest.mark.slow


def opened(model, **settings):
    return LLM(model, **{"tokenizer": byte_tokenizer(), "device": "cpu"} | settings)


@pytest.mark.parametrize(
    ("architecture", "tied"), [("gptj", False), ("gpt_neox", True), ("codegen", False)]
)
def test_a_model_is_served_from_a_copy_and_left_as_it_was(architecture, tied):
    model = small_model(architecture, tie_word_embeddings=tied)
    model(torch.tensor([IDS]), output_hidden_states=True)  # transformers adds hooks for this.
    before = copy.deepcopy(model)
    with opened(model, pack_weights=False) as llm:
        torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
        assert model.config.to_dict() == before.config.to_dict()
        for parameter in model.parameters():
            parameter.data.zero_()
        assert_scores_as(llm, before)
        memory = weakref.ref(parameter.untyped_storage())
        del model, parameter
        gc.collect()
        assert memory() is None


def test_edited_weights_are_served_and_not_the_cached_rounding_of_their_source(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(rounded, "FEWEST_PARAMETERS", 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    folder = save(small_model("gptj"), tmp_path / "model")
    LLM(folder, device="cpu", quantize="int8").close()
    assert list(tmp_path.glob("cache/**/0.pt"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = edited(model, random_edits(model, rank=1))
    with opened(model, tokenizer=folder, quantize="int8") as llm:
        assert_scores_as(llm, model, tolerance=0.1)


def test_the_tokenizers_additions_and_the_generation_config_are_used():
    model = small_model("gptj").to(torch.bfloat16)
    model.generation_config.do_sample = False
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer())
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "{{ messages[0].content }}<new>"
    with opened(model, tokenizer=tokenizer) as llm:
        [reply] = llm.chat([{"role": "user", "content": "a"}], max_tokens=1)
    ids = tokenizer("a<new>", return_tensors="pt").input_ids
    assert reply.token_ids == [model.float()(ids).logits[0, -1, :258].argmax()]


def test_a_model_with_no_head_embeds_though_its_config_names_one():
    trunk = small_model("gptj", architectures=["GPTJForCausalLM"]).transformer
    with opened(trunk) as llm:
        [vector] = llm.embed([IDS], normalize=False)
    weights = torch.arange(1.0, len(IDS) + 1)  # The default pooling is SGPT's weighted mean.
    wanted = weights @ trunk(torch.tensor([IDS])).last_hidden_state[0].detach() / weights.sum()
    torch.testing.assert_close(torch.tensor(vector), wanted, atol=1e-4, rtol=0)


def test_a_peft_model_is_refused_until_it_is_merged(tmp_path):
    model = small_model("gptj")
    tuned = save_adapter(model, tmp_path, r=2, target_modules=["q_proj"])
    with pytest.raises(GptjError, match=r"is a PeftModel.*merge_and_unload"):
        opened(tuned)
    with pytest.raises(GptjError, match=r"h\.0\.attn\.q_proj .* PEFT's layers.*merge_and_unload"):
        opened(tuned.get_base_model())
    with opened(model, lora=tmp_path) as llm:
        assert_scores_as(llm, tuned)
    with opened(copy.deepcopy(tuned).merge_and_unload()) as llm:
        assert_scores_as(llm, tuned)


def hooked(model):
    model.transformer.h[1].register_forward_hook(lambda *_: None)
    return model


def patched(model):
    model.transformer.h[1].mlp.forward = torch.zeros_like
    return model


def with_relu(model):
    model.transformer.h[0].mlp.act = torch.nn.ReLU()
    return model


def gpt2(_):
    return transformers.GPT2Model(transformers.GPT2Config(n_embd=12, n_layer=1, vocab_size=8))


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (hooked, {}, r"transformer\.h\.1 in the GPTJForCausalLM in memory has a hook"),
        (patched, {}, r"h\.1\.mlp .* replaced forward"),
        (with_relu, {}, r"h\.0\.mlp\.act .* is a torch.*ReLU"),
        (torch.nn.DataParallel, {}, "DataParallel, whose code"),
        (lambda model: model.to("meta"), {}, "meta device"),
        (gpt2, {}, 'GPT2Model in memory is "gpt2", but the only architectures'),
        (copy.copy, {"tokenizer": None}, "needs its tokenizer"),
        (copy.copy, {"tokenizer": 3}, "tokenizer: must be .* not a int"),
        (copy.copy, {"revision": "main"}, "revision: does not apply"),
    ],
)
def test_what_would_not_be_served_is_refused_by_name(change, settings, words):
    with pytest.raises(GptjError, match=words):
        opened(change(small_model("gptj")), **settings)
