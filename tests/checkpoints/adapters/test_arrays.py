import asyncio

import numpy as np
import pytest
import torch

from serve_app import LLM, AsyncLLM, GptjError, RequestError
from tests.checkpoints.builders import byte_tokenizer, save
from tests.support.adapters import save_adapter
from tests.support.edits import IDS, assert_scores_as, edited, random_edits, small_model

pytestmark = pytest.mark.slow

FC_OUT = "transformer.h.0.mlp.fc_out"
KEY, VALUE = np.ones(256), np.ones(64)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return small_model("gptj")


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, tokenizer=byte_tokenizer(), device="cpu")


@pytest.mark.parametrize("architecture", ["gptj", "gpt_neox", "codegen"])
def test_an_edit_of_any_linear_module_equals_the_edited_weights(architecture, tmp_path):
    model = small_model(architecture)
    edits = random_edits(model, rank=3)
    with LLM(save(model, tmp_path), device="cpu") as llm:
        llm.add_adapter("edit", edits)
        assert_scores_as(llm, edited(model, edits), adapter="edit")
        assert_scores_as(llm, model)


def test_a_replaced_adapter_reuses_no_cached_prefix_and_a_removed_one_is_refused(llm, model):
    for rank in range(1, 11):  # There are more versions than slots.
        edits = {FC_OUT: (torch.randn(256, rank).double() / 16, torch.randn(64, rank).double())}
        llm.add_adapter("edit", edits)
        assert_scores_as(llm, edited(model, edits), adapter="edit")
    llm.remove_adapter("edit")
    with pytest.raises(RequestError, match="'edit' is not served"):
        llm.generate("a", adapter="edit")
    with pytest.raises(RequestError, match="added no adapter 'edit'"):
        llm.remove_adapter("edit")


@pytest.mark.parametrize("ranks", [(), (1024,)], ids=["ROME's vectors", "the largest rank"])
def test_the_arrays_are_copied(llm, model, ranks):
    keys, values = torch.randn(256, *ranks, requires_grad=True), torch.randn(64, *ranks) / 256
    wanted = edited(model, {FC_OUT: (keys, values)})
    llm.add_adapter("copied", {FC_OUT: (keys, values.numpy())})
    keys.data.zero_()
    values.zero_()
    assert_scores_as(llm, wanted, adapter="copied")


def test_a_stream_ends_under_the_weights_that_it_began_with(llm, model):
    options = {"adapter": "brief", "temperature": 0, "max_tokens": 20, "ignore_eos": True}
    edits = random_edits(model, rank=2)
    llm.add_adapter("lasting", edits)
    llm.add_adapter("brief", edits)
    stream = llm.stream(IDS, **options)
    llm.remove_adapter("brief")
    [wanted] = llm.generate(IDS, **options | {"adapter": "lasting"})
    assert [token for piece in stream for token in piece.token_ids] == wanted.token_ids


def test_tiny_keys_survive_float16(model):
    edits = {FC_OUT: (torch.randn(256) * 1e-9, torch.randn(64) * 1e8)}
    with LLM(model, tokenizer=byte_tokenizer(), device="cpu", dtype="float16") as llm:
        llm.add_adapter("edit", edits)
        assert_scores_as(llm, edited(model, edits), tolerance=0.02, adapter="edit")


def test_arrays_join_the_adapters_that_the_settings_list(model, tmp_path):
    tuned = save_adapter(model, tmp_path / "tuned", r=2, target_modules=["q_proj"])
    edits = random_edits(model, rank=5)

    async def scores():
        settings = {"tokenizer": byte_tokenizer(), "device": "cpu", "adapters": tmp_path / "tuned"}
        async with AsyncLLM(model, **settings) as llm:
            with pytest.raises(RequestError, match="the setting adapters lists tuned"):
                llm.add_adapter("tuned", edits)
            llm.add_adapter("edit", edits)
            calls = (llm.score(IDS[1:], IDS[:1], adapter=name) for name in ("tuned", "edit"))
            return [score.perplexity for [score] in await asyncio.gather(*calls)]

    ids = torch.tensor([IDS])
    wanted = [one(ids, labels=ids).loss.exp().item() for one in (tuned, edited(model, edits))]
    assert asyncio.run(scores()) == pytest.approx(wanted, rel=1e-4)


def test_arrays_hide_a_folder_of_their_name_until_they_are_removed(model, tmp_path):
    tuned = save_adapter(model, tmp_path / "tuned", r=2, target_modules=["q_proj"])
    edits = random_edits(model, rank=1)
    with LLM(model, tokenizer=byte_tokenizer(), device="cpu", adapters_dir=tmp_path) as llm:
        llm.add_adapter("tuned", edits)
        assert_scores_as(llm, edited(model, edits), adapter="tuned")
        llm.remove_adapter("tuned")
        assert_scores_as(llm, tuned, adapter="tuned")


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({}, "needs a mapping"),
        ({FC_OUT: np.ones((64, 256))}, r"fc_out in the adapter bad must be a pair"),
        ({FC_OUT: (VALUE, KEY)}, r"keys of shape \[64\].*\[256, rank\] and \[64, rank\]"),
        ({FC_OUT: (np.ones((256, 2)), np.ones((64, 3)))}, r"\[256, 2\].*\[64, 3\]"),
        ({FC_OUT: (np.ones((256, 0)), np.ones((64, 0)))}, r"\[256, 0\]"),
        ({FC_OUT: (np.ones((256, 1025)), np.ones((64, 1025)))}, "max_adapter_rank is 1024"),
        ({FC_OUT: (KEY * np.nan, VALUE)}, "NaN"),
        ({FC_OUT: (KEY * 1j, VALUE)}, "real numbers"),
        ({FC_OUT: ("keys", None)}, "real numbers"),
        ({FC_OUT: (KEY, VALUE), f"{FC_OUT}.weight": (KEY, VALUE)}, "given twice"),
        ({FC_OUT: (KEY, VALUE), "h.0.mlp.fc_out": (KEY, VALUE)}, "under two names"),
        ({"transformer.h.2.mlp.fc_out": (KEY, VALUE)}, "h.2.mlp.fc_out .* not a linear module"),
        ({"lm_head": (VALUE, np.ones(272))}, "lm_head .* not a linear module"),
        ({"gpt_neox.layers.0.attention.dense": (VALUE, VALUE)}, "not a Pythia"),
    ],
)
def test_bad_edits_are_refused_by_name(llm, edits, words):
    with pytest.raises(GptjError, match=words):
        llm.add_adapter("bad", edits)
