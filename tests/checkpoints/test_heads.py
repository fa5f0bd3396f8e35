"""Embedding models, classifiers and reward models, against the libraries that save them."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, GPT2Tokenizer, pipeline

from serve_app import LLM, RequestError
from serve_app.checkpoints.identity import identify
from serve_app.cli.convert import convert
from serve_app.errors import CheckpointError, SettingsError
from serve_app.settings.engine import EngineSettings
from tests.checkpoints.builders import edit_json, small_gptj
from tests.support import heads
from tests.support.adapters import save_adapter
from tests.support.engines import STORY, reference

pytestmark = pytest.mark.slow

TEXTS = ["A cat", " The river rose all night.\n", STORY[:200], "日本"]
END = 0


def load(folder, **settings):
    return LLM(folder, **{"dtype": "float32", "kv_cache_tokens": 1024} | settings)


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def gptj(tmp_path_factory):
    """A GPT-J with a vocabulary of a few hundred tokens, which loads much faster than GPT-2's."""
    folder = tmp_path_factory.mktemp("gptj")
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([STORY], min_frequency=1, special_tokens=["<|endoftext|>"])
    trained.save_model(str(vocabulary := tmp_path_factory.mktemp("vocabulary")))
    GPT2Tokenizer.from_pretrained(vocabulary).save_pretrained(folder)
    tokens = {"vocab_size": trained.get_vocab_size(), "bos_token_id": END, "eos_token_id": END}
    small_gptj(n_embd=64, n_positions=256, **tokens).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def encode(gptj):
    return AutoTokenizer.from_pretrained(gptj).encode


@pytest.fixture(scope="module")
def sgpt(gptj, tmp_path_factory):
    """With its files as the sentence-transformers of 2022 wrote them."""
    folder = tmp_path_factory.mktemp("sgpt")
    model = heads.sentence_model(gptj, folder)
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_weightedmean_tokens": True}
    places = {"Transformer": "", "Pooling": "1_Pooling"}
    for name, value in {
        "1_Pooling/config.json": {"word_embedding_dimension": 64} | flags,
        "sentence_bert_config.json": {"max_seq_length": 64, "do_lower_case": False},
        "modules.json": [
            {
                "idx": n,
                "name": str(n),
                "path": place,
                "type": f"sentence_transformers.models.{kind}",
            }
            for n, (kind, place) in enumerate(places.items())
        ],
    }.items():
        (folder / name).write_text(json.dumps(value))
    edit_json(folder / "tokenizer_config.json", model_max_length=2048)
    return folder, model


@pytest.mark.parametrize(
    ("mode", "normalize"),
    [("mean", True), ("lasttoken", False), ("cls", False), ("mean_sqrt_len_tokens", False)],
)
def test_each_pooling_is_that_of_sentence_transformers(gptj, tmp_path, mode, normalize):
    prompts = {"query": "Question: ", "document": "Passage: "}
    model = heads.sentence_model(gptj, tmp_path, mode, normalize, prompts=prompts)
    llm = load(tmp_path, max_step_tokens=16)
    close(llm.embed(TEXTS), model.encode(TEXTS))
    close(llm.embed(TEXTS, input_type="query"), model.encode_query(TEXTS))
    close(llm.embed(TEXTS, input_type="document"), model.encode_document(TEXTS))
    close(llm.embed(STORY, truncate=True), model.encode([STORY]))


def resaved(base, folder, change, **options):
    """A model with one of sentence-transformers' options set, as that library loads it again."""
    from sentence_transformers import SentenceTransformer

    model = heads.sentence_model(base, folder, "mean", normalize=True, length=16, **options)
    change(model[0])
    model.save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize(
    ("options", "side"),
    [
        ({"truncate_dim": 8}, "right"),
        ({}, "left"),
        ({"prompts": {"query": "", "other": "Text: "}, "default_prompt_name": "other"}, "right"),
    ],
    ids=str,
)
def test_a_saved_option_is_honoured_and_survives_converting(gptj, tmp_path, options, side):
    def set_side(trunk):
        trunk.tokenizer.truncation_side = trunk.tokenizer.init_kwargs["truncation_side"] = side

    model = resaved(gptj, tmp_path / "saved", set_side, **options)
    assert model.tokenizer.truncation_side == side
    convert(str(tmp_path / "saved"), tmp_path / "converted")
    for folder in ("saved", "converted"):
        llm = load(tmp_path / folder)
        close(llm.embed(TEXTS, truncate=True), model.encode(TEXTS))
        close(llm.embed(TEXTS, truncate_prompt_tokens=-1), model.encode(TEXTS))
        close(llm.embed(TEXTS, truncate=True, input_type="query"), model.encode_query(TEXTS))
        close(llm.embed(TEXTS, truncate=True, input_type="document"), model.encode_document(TEXTS))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("query_length", 4),
        ("document_length", 4),
        ("processing_kwargs", {"text": {"max_length": 4}}),
        ("modality_config", {"message": {"method": "forward", "method_output_name": "x"}}),
    ],
)
def test_a_saved_option_that_we_lack_is_refused_by_name(gptj, tmp_path, name, value):
    model = heads.sentence_model(gptj, tmp_path)
    setattr(model[0], name, value)
    model.save(str(tmp_path), create_model_card=False)
    with pytest.raises(RequestError, match=f"its setting '{name}' is not supported"):
        load(tmp_path).embed("A cat")


def test_sgpts_own_files_and_its_limit(sgpt):
    folder, model = sgpt
    llm = load(folder)
    close(llm.embed(TEXTS), model.encode(TEXTS))
    close(llm.embed(TEXTS, dimensions=8), model.encode(TEXTS, truncate_dim=8))
    close(llm.embed(TEXTS, normalize=True), model.encode(TEXTS, normalize_embeddings=True))
    close(llm.embed(STORY * 100, truncate=True), model.encode([STORY]))
    with pytest.raises(RequestError, match=r"more than this model's 64 tokens.*index 1"):
        llm.embed(["Hi", STORY])
    for ask in (llm.generate, llm.score, llm.classify):
        with pytest.raises(RequestError, match=r"It can embed \(/v1/embeddings"):
            ask("Hi")


def test_a_specb_model_has_brackets_and_keeps_them_when_converted(sgpt, gptj, tmp_path, encode):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(sgpt[0], tmp_path / "SGPT-5.8B-weightedmean-msmarco-specb-bitfit")
    convert(str(folder), tmp_path / "converted")
    trunk = reference(gptj).transformer
    renamed = load(sgpt[0], sgpt_brackets=True)
    for llm in (load(folder), load(tmp_path / "converted"), renamed):
        for input_type, (start, end) in {"query": "[]", "document": "{}", None: "{}"}.items():
            ids = encode(start) + encode(STORY)[:62] + encode(end)
            wanted = heads.weighted_mean(trunk, ids, normalize=False)
            close(llm.embed(STORY, input_type=input_type, truncate=True)[0], wanted)
    reopened = SentenceTransformer(str(tmp_path / "converted"), device="cpu")
    close(reopened.encode(TEXTS), sgpt[1].encode(TEXTS))


def test_input_type_is_refused_where_only_a_name_could_have_told_of_brackets(sgpt):
    folder, model = sgpt
    with pytest.raises(RequestError, match=r"input_type: .* sgpt_brackets"):
        load(folder).embed(TEXTS, input_type="query")
    close(load(folder, sgpt_brackets=False).embed(TEXTS, input_type="query"), model.encode(TEXTS))


def test_an_adapter_embeds_as_its_own_files_say(gptj, tmp_path):
    from peft import LoraConfig

    prompts = {"query": "Question: ", "document": ""}
    model = heads.sentence_model(gptj, tmp_path / "base", "lasttoken", prompts=prompts)
    model.add_adapter(LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.save(str(tuned := tmp_path / "tuned"), create_model_card=False)
    assert not (tuned / "model.safetensors").exists()
    convert(str(gptj), tmp_path / "merged", lora=str(tuned))
    wanted = model.encode_query(TEXTS)
    beside = load(gptj, adapters=tuned)
    close(beside.embed(TEXTS, input_type="query", adapter="tuned"), wanted)
    close(np.linalg.norm(beside.embed(TEXTS), axis=1), 1)
    for llm in (load(gptj, lora=tuned), load(tmp_path / "merged")):
        close(llm.embed(TEXTS, input_type="query"), wanted)
    before = identify(EngineSettings(adapters=tuned))
    edit_json(tuned / "1_Pooling/config.json", pooling_mode="max")
    assert identify(EngineSettings(adapters=tuned)) != before
    with pytest.raises(RequestError, match="cannot embed, because it pools by"):
        load(gptj, adapters=tuned).embed("Hi", adapter="tuned")


def test_a_plain_gptj_embeds_by_a_normalised_weighted_mean(gptj, tmp_path, encode):
    tuned = save_adapter(reference(gptj), tmp_path / "tuned", target_modules=["v_proj"])
    llm = load(gptj, adapters=tmp_path / "tuned")
    for adapter, model in {None: reference(gptj), "tuned": tuned}.items():
        wanted = [heads.weighted_mean(model.transformer, encode(text)) for text in TEXTS]
        close(llm.embed(TEXTS, adapter=adapter), wanted)
    close(np.linalg.norm(llm.embed(TEXTS, dimensions=8), axis=1), 1)
    with pytest.raises(RequestError, match=r"no head to classify with. It can generate and score"):
        llm.classify("Hi")


def test_a_pooling_that_we_lack_is_refused_by_name_and_changes_the_models_identity(sgpt, tmp_path):
    folder = shutil.copytree(sgpt[0], tmp_path / "model")
    before = identify(EngineSettings(model=folder))
    edit_json(folder / "1_Pooling/config.json", pooling_mode_max_tokens=True)
    assert identify(EngineSettings(model=folder)) != before
    with pytest.raises(RequestError, match=r"cannot embed, because it pools by \[.*'max'"):
        load(folder).embed("Hi")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"path": "2", "type": "a.Dense"}]))
    with pytest.raises(RequestError, match="Transformer, Pooling, Dense"):
        load(folder).embed("Hi")


@pytest.mark.parametrize(
    ("problem_type", "squash"),
    [
        (None, lambda logits: logits.softmax(0)),
        ("multi_label_classification", torch.sigmoid),
        ("regression", lambda logits: logits),
    ],
)
def test_a_classifier_is_that_of_transformers(gptj, tmp_path, encode, problem_type, squash):
    model = heads.classifier(gptj, tmp_path / "model", problem_type=problem_type)
    convert(str(tmp_path / "model"), tmp_path / "converted")
    reopened = AutoModelForSequenceClassification.from_pretrained(tmp_path / "converted")
    inputs = [*map(encode, TEXTS), [5, END, 6, END, END]]
    for llm in (load(tmp_path / name, max_step_tokens=16) for name in ("model", "converted")):
        for ids, found in zip(inputs, llm.classify(inputs), strict=True):
            logits = model(torch.tensor([ids])).logits[0]
            close(found.logits, logits)
            close(found.probs, squash(logits))
            close(reopened(torch.tensor([ids])).logits[0].detach(), logits)
            best = None if problem_type == "regression" else heads.LABELS[logits.argmax()]
            assert found.label == best
    with pytest.raises(RequestError, match=r"has no LM head.*It can classify"):
        llm.generate("Hi")


def test_a_lone_label_gets_a_sigmoid_as_in_transformers_pipeline(gptj, tmp_path):
    heads.classifier(gptj, tmp_path / "model", labels=["toxic"])
    convert(str(tmp_path / "model"), tmp_path / "converted")
    for folder in (tmp_path / "model", tmp_path / "converted"):
        (wanted,) = pipeline("text-classification", str(folder), device="cpu")(TEXTS[1])
        (found,) = load(folder).classify(TEXTS[1])
        assert found.label == wanted["label"]
        close(found.probs, [wanted["score"]])


@pytest.mark.parametrize(("position", "last"), [("at_end_token", [END]), ("before_end_token", [])])
def test_a_reward_model_is_read_where_the_setting_says(gptj, tmp_path, encode, position, last):
    reward = heads.reward_model(gptj, source := tmp_path / "model")
    for attempt in (load, lambda folder: convert(str(folder), tmp_path / "converted")):
        with pytest.raises(CheckpointError, match="Set reward_position"):
            attempt(source)
    convert(str(source), tmp_path / "converted", reward_position=position)
    wanted = [[reward(encode(text) + last)] for text in TEXTS]
    for llm in (load(source, reward_position=position), load(tmp_path / "converted")):
        for ending in ("", "<|endoftext|>", "<|endoftext|> more<|endoftext|>"):
            found = llm.classify([text + ending for text in TEXTS])
            close([one.probs for one in found], wanted)
            assert {one.label for one in found} == {None}
    (cut,) = llm.classify(STORY, truncate_prompt_tokens=5)
    close(cut.probs, [reward(encode(STORY)[: 5 - len(last)] + last)])
    with pytest.raises(RequestError, match="no text before its first end token"):
        llm.classify([END, 5])
    reopened = AutoModelForSequenceClassification.from_pretrained(tmp_path / "converted")
    close(reopened(torch.tensor([[*encode(TEXTS[0]), END]])).logits[0].detach(), wanted[0])


def test_a_classifier_that_was_trained_as_a_lora(gptj, tmp_path, encode):
    kind = "multi_label_classification"
    base = heads.classifier(gptj, tmp_path / "unused", problem_type=kind)
    tuned = save_adapter(
        base, lora := tmp_path / "lora", task_type="SEQ_CLS", target_modules=["v_proj"]
    )
    with pytest.raises(CheckpointError, match=r"changes score\.weight.*lora="):
        load(gptj, adapters=lora)
    with pytest.raises(CheckpointError, match="Set problem_type"):
        load(gptj, lora=lora)
    with pytest.raises(SettingsError, match=r"problem_type: .* has no classifier head"):
        load(gptj, problem_type=kind)
    told = load(gptj, lora=lora, problem_type=kind)
    base.config.save_pretrained(lora)
    logits = tuned(torch.tensor([encode(STORY)])).logits[0]
    for llm in (told, load(gptj, lora=lora)):
        (found,) = llm.classify(STORY)
        close(found.logits, logits)
        close(found.probs, logits.sigmoid())


def test_a_pythia_classifier(tmp_path):
    name = "EleutherAI/pythia-14m"
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    for saved in (model, tokenizer):
        saved.save_pretrained(tmp_path)
    wanted = model(**tokenizer(TEXTS[1], return_tensors="pt")).logits[0].detach()
    np.testing.assert_allclose(load(tmp_path).classify(TEXTS[1])[0].logits, wanted, atol=2e-3)


def test_no_model_runs_on_a_missing_head_or_with_wrong_labels(sgpt, gptj, tmp_path):
    folder = shutil.copytree(sgpt[0], tmp_path / "bare")
    for architecture, words in {
        "GPTJForSequenceClassification": "lacks score.weight",
        "GPTJForCausalLM": "has no LM head",
    }.items():
        edit_json(folder / "config.json", architectures=[architecture])
        with pytest.raises(CheckpointError, match=words):
            load(folder)
    edit_json(folder / "config.json", architectures=["GPTJModel"], tie_word_embeddings=True)
    with pytest.raises(RequestError, match="has no LM head"):
        load(folder).generate("Hi")
    with pytest.raises(SettingsError, match=r"draft_model: .* has no LM head"):
        load(gptj, draft_model=folder)
    heads.classifier(gptj, tmp_path / "classifier")
    edit_json(tmp_path / "classifier/config.json", id2label={"0": "no", "1": "yes"})
    with pytest.raises(CheckpointError, match=r"id2label .* needs the ids 0 to 2"):
        load(tmp_path / "classifier")


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_quantised_folder_keeps_the_head(gptj, tmp_path, capsys, scheme):
    heads.classifier(gptj, tmp_path / "model")
    convert(str(tmp_path / "model"), tmp_path / "small", quantize=scheme)
    assert "cosine to the original's is 0.9" in capsys.readouterr().out
    stored = load(tmp_path / "small").classify(TEXTS)
    rounded = load(tmp_path / "model", quantize=scheme).classify(TEXTS)
    assert [one.label for one in stored] == [one.label for one in rounded]
    close([one.probs for one in stored], [one.probs for one in rounded])
