import shutil

import pytest
from transformers import AutoTokenizer

from tests.support.engines import STORY
from tests.support.models import random_gptj

CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="package")
def folder(narrow_folder, tmp_path_factory):
    """A random model with a context of 64, and a small tokenizer that joins spaces to words."""
    path = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained(narrow_folder).train_new_from_iterator([STORY], 400)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(path)
    end = tokenizer.eos_token_id
    shape = {"n_embd": 64, "n_layer": 2, "n_head": 2, "rotary_dim": 16, "n_positions": 64}
    model = random_gptj(**shape, vocab_size=len(tokenizer), bos_token_id=end, eos_token_id=end)
    model.lm_head.bias.data[end] += 4  # Some generated texts then end by themselves.
    model.save_pretrained(path)
    yield path
    shutil.rmtree(path)
