import pytest

from serve_app import LLM, GptjError
from tests.support.edits import assert_scores_as, edited, random_edits, small_model

pytestmark = pytest.mark.gpu


def test_a_gpu_takes_arrays_once_it_has_reserved_their_rank(narrow_folder):
    model = small_model("gpt_neox")
    settings = {"tokenizer": narrow_folder, "device": "cuda", "gpu_path": "plain"}
    settings |= {"kv_cache_tokens": 256, "max_step_tokens": 64}
    with LLM(model, **settings) as llm, pytest.raises(GptjError, match="max_adapter_rank=N"):
        llm.add_adapter("edit", random_edits(model, rank=1))
    with LLM(model, max_adapter_rank=4, max_loaded_adapters=1, **settings) as llm:
        for rank in (4, 1):
            llm.add_adapter("edit", edits := random_edits(model, rank))
            assert_scores_as(llm, edited(model, edits), tolerance=1e-3, adapter="edit")
        with pytest.raises(GptjError, match="has rank 5, but max_adapter_rank is 4"):
            llm.add_adapter("edit", random_edits(model, rank=5))
