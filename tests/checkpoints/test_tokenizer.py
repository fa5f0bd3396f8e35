import json
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers

from serve_app import LLM
from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.identity import identify
from serve_app.settings.engine import EngineSettings
from tests.checkpoints.builders import (
    END,
    ROWS,
    assert_refused,
    byte_tokenizer,
    edit_json,
    save,
    small_gptj,
)
from tests.support.engines import STORY


def tokenizer_of(folder, **options):
    return tokenizers.Tokenizer.from_str(open_checkpoint(str(folder), **options).tokenizer_json)


def without_tokenizer(rows, folder):
    small_gptj(vocab_size=rows, n_embd=16, eos_token_id=50256).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("rows", [50257, 50400])
def test_gpt2_stands_in_when_the_vocabulary_fits(rows, tmp_path, caplog):
    checkpoint = open_checkpoint(str(without_tokenizer(rows, tmp_path)))
    tokenizer = tokenizers.Tokenizer.from_str(checkpoint.tokenizer_json)
    assert tokenizer.encode("Hello world").ids == [15496, 995]
    assert checkpoint.config.eos_token_id == 50256
    assert "using GPT-2's" in caplog.text


def with_sentencepiece(folder, name, **training):
    """Trains a model of 400 pieces, and saves it as the folder's only vocabulary."""
    with (folder / name).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(STORY.split(". ")),
            model_writer=file,
            vocab_size=400,
            hard_vocab_limit=False,
            minloglevel=2,
            **training,
        )
    return sentencepiece.SentencePieceProcessor(str(folder / name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "training", "text"),
    [
        ("spiece.model", "T5Tokenizer", {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}, ""),
        (
            "tokenizer.model",
            "LlamaTokenizer",
            {"model_type": "bpe", "byte_fallback": True},
            " 日本",
        ),
    ],
)
def test_a_sentencepiece_model_encodes_and_streams_as_its_library_does(
    tmp_path, name, kind, training, text
):
    small_gptj(vocab_size=512, n_embd=16, eos_token_id=50256).save_pretrained(tmp_path)
    before = identify(EngineSettings(model=tmp_path))
    pieces = with_sentencepiece(tmp_path, name, **training)
    assert identify(EngineSettings(model=tmp_path)) != before
    assert_refused(tmp_path, name, "Set tokenizer_class")
    edit_json(tmp_path / "config.json", tokenizer_class=kind)
    text = " ".join(STORY.split()[:5]) + text
    assert tokenizer_of(tmp_path).encode(text, add_special_tokens=False).ids == pieces.encode(text)
    llm = LLM(tmp_path, kv_cache_tokens=64)
    words = [n for n in range(len(pieces)) if pieces.id_to_piece(n).strip("▁").isalpha()]
    streamed = list(llm.stream(text, max_tokens=20, allowed_token_ids=words, seed=1))
    new = "".join(piece.text for piece in streamed)
    tokens = [token for piece in streamed for token in piece.token_ids]
    assert " " in new and text + new == pieces.decode(pieces.encode(text) + tokens)


def test_a_vocabulary_that_the_named_tokenizer_does_not_read_is_refused(tmp_path):
    with_sentencepiece(without_tokenizer(50400, tmp_path), "mine.spm")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer"}')
    assert_refused(tmp_path, "mine.spm")


def test_codegens_first_configs_do_not_end_a_text_at_a_hash_sign(tmp_path, caplog):
    small_gptj(vocab_size=50400, n_embd=16, eos_token_id=2).save_pretrained(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path))
    assert (checkpoint.config.eos_token_id, checkpoint.other_end_tokens) == (50256, ())
    assert "The end token is <|endoftext|> (50256), not 2" in caplog.text


def test_a_vocabulary_of_its_own(tmp_path, caplog):
    """KoGPT: 64512 rows, and 50256 is an ordinary word."""
    folder = without_tokenizer(64512, tmp_path)
    assert_refused(folder, "64512", "--tokenizer")
    words = {"[PAD]": 0, "[END]": 1} | {f"\N{HANGUL SYLLABLE GA}{n}": n for n in range(2, 63999)}
    own = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]"))
    own.save(str(folder / "tokenizer.json"))
    assert open_checkpoint(str(folder)).config.eos_token_id == 50256
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "[END]"}}))
    config = open_checkpoint(str(folder)).config
    assert (config.vocab_size, config.eos_token_id) == (64512, 1)
    assert "The end token is [END] (1), not 50256" in caplog.text


def test_gptj_tokenizer_on_50257_rows(tiny_folder, tmp_path, caplog):
    shutil.copy(tiny_folder / "tokenizer.json", without_tokenizer(50257, tmp_path))
    tokenizer = tokenizer_of(tmp_path)
    assert max(tokenizer.encode("<|extratoken_7|><|endoftext|>").ids) == 50256
    assert "no rows" not in caplog.text


def test_an_added_token_without_a_row_is_plain_text(folder, caplog):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([f"<{n}>" for n in range(END + 1, ROWS)] + ["<pad>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert len(tokenizer_of(folder).encode("<pad>").ids) == len("<pad>")
    assert "no rows for <pad>" in caplog.text


def test_vocab_and_merges(folder):
    wanted = byte_tokenizer()
    (folder / "tokenizer.json").unlink()
    wanted.model.save(str(folder))
    (folder / "added_tokens.json").write_text(json.dumps({"<|endoftext|>": END}))
    text = "A caf\N{LATIN SMALL LETTER E WITH ACUTE}<|endoftext|>"
    assert tokenizer_of(folder).encode(text).ids == wanted.encode(text).ids
    (folder / "merges.txt").unlink()
    assert_refused(folder, "no merges.txt")


@pytest.mark.parametrize("name", ["", "mine.json"])
def test_a_chosen_tokenizer_wins(folder, tmp_path, name):
    byte_tokenizer("<|done|>").save(str(tmp_path / (name or "tokenizer.json")))
    assert tokenizer_of(folder, tokenizer=str(tmp_path / name)).id_to_token(END) == "<|done|>"


def test_tokenizers_that_do_not_fit(folder, tiny_folder, tmp_path):
    assert_refused(folder, f"more tokens than the model's {ROWS}", tokenizer=str(tiny_folder))
    assert_refused(folder, "no tokenizer.json", tokenizer=str(tmp_path))
    (folder / "tokenizer.json").write_text("{}")
    assert_refused(folder, "tokenizer.json", "damaged")


def test_no_end_token(model, tmp_path):
    folder = save(model, tmp_path / "model")
    byte_tokenizer("<|done|>").save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", eos_token_id=50256)
    assert_refused(folder, "end token")


@pytest.mark.slow
def test_opening_does_not_import_transformers(folder):
    script = (
        "import sys; from serve_app.checkpoints.checkpoint import open_checkpoint;"
        "list(open_checkpoint(sys.argv[1]).parts()); print('transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "False\n"
