"""A draft model on its way through the object store to a real replica."""

import pytest

from benchmarks.harness.server import running_server
from tests.serving.calls import complete
from tests.support.drafts import gpt_neo_folder
from tests.support.engines import random_ids, reference_greedy

pytestmark = pytest.mark.ray


def test_a_server_drafts_and_gives_transformers_text(tiny_folder, tmp_path):
    draft = gpt_neo_folder(tmp_path / "draft", tiny_folder, vocab_size=50257)
    prompt = random_ids(20)
    with running_server(cwd=tmp_path, model=tiny_folder, draft_model=draft.name) as server:
        [(_, tokens)] = complete(server, prompt, temperature=0, max_tokens=20)
        assert tokens == reference_greedy(tiny_folder, prompt, 20)
        assert "drafts by draft" in server.log()
        assert "Traceback" not in server.log()
