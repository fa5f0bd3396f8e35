import copy
import io
import zipfile

import numpy as np
import pytest
import torch

from serve_app.checkpoints.adapters.soft_prompts import load_soft_prompts
from serve_app.errors import CheckpointError
from tests.checkpoints.builders import truncate

VALUES = torch.randn(3, 5, 32, generator=torch.Generator().manual_seed(0))


def kobold_zip(path, array, member="tensor.npy"):
    buffer = io.BytesIO()
    np.save(buffer, array)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(member, buffer.getvalue(), zipfile.ZIP_LZMA)
        archive.writestr("meta.json", '{"name": "A tale", "supported": "GPT-J-6B"}')
    return str(path)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_three_forms_in_the_order_given(model, tmp_path):
    from peft import PromptTuningConfig, get_peft_model

    settings = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    tuned = get_peft_model(copy.deepcopy(model), settings)
    tuned.save_pretrained(tmp_path / "tuned.v2")
    np.save(tmp_path / "table.npy", VALUES.half().numpy())
    story = kobold_zip(
        tmp_path / "story.ZIP", VALUES[0].bfloat16().view(torch.int16).numpy().view("V2")
    )
    prompts = load_soft_prompts([str(tmp_path / "table.npy"), story, f"{tmp_path}/tuned.v2/"], 32)
    assert list(prompts) == ["table-0", "table-1", "table-2", "story", "tuned.v2"]
    wanted = [*VALUES.half(), VALUES[0].bfloat16(), tuned.get_prompt(1)[0]]
    for found, tensor in zip(prompts.values(), wanted, strict=True):
        np.testing.assert_array_equal(found, tensor.detach().float().numpy(), strict=True)


@pytest.mark.parametrize(
    "array",
    [
        VALUES[:1].numpy(),
        VALUES[0].double().numpy(),
        VALUES[0].numpy().astype(">f4"),
        np.asfortranarray(VALUES[0].numpy()),
    ],
)
def test_one_prompt_however_it_is_stored(array, tmp_path):
    np.save(tmp_path / "a.npy", array)
    rezipped = kobold_zip(tmp_path / "b.zip", array, "b/tensor.npy")
    prompts = load_soft_prompts([str(tmp_path / "a.npy"), rezipped], 32)
    for name in "ab":
        np.testing.assert_array_equal(prompts[name], VALUES[0].numpy(), strict=True)


@pytest.mark.parametrize(
    ("array", "problem"),
    [
        (np.zeros((5, 64)), r"\[5, 64\].*\[tokens, 32\]"),
        (np.zeros(32), "shape"),
        (np.zeros((0, 32)), "shape"),
        (np.zeros((5, 32), np.int64), "int64"),
        (np.full((5, 32), np.nan), "NaN"),
        (np.array([{}]), "allow_pickle"),
    ],
)
def test_bad_arrays(array, problem, tmp_path):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(CheckpointError, match=f"bad.npy.*{problem}"):
        load_soft_prompts([str(tmp_path / "bad.npy")], 32)


def test_bad_files(tmp_path):
    for name in ("a.npy", "cut.npy"):
        np.save(tmp_path / name, VALUES[0].numpy())
    truncate(tmp_path / "cut.npy")
    kobold_zip(tmp_path / "a.zip", VALUES[0].numpy())
    kobold_zip(tmp_path / "other.zip", VALUES[0].numpy(), "weights.npy")
    (tmp_path / "notes.txt").write_text("Be brief.")
    problems = {
        "absent.npy": "does not exist",
        "cut.npy": "truncated",
        "a.zip": "Two soft prompts are named 'a'",
        "other.zip": "exactly one tensor.npy",
        "notes.txt": "not a soft prompt",
        ".": "no adapter_config.json",
    }
    for name, problem in problems.items():
        with pytest.raises(CheckpointError, match=problem):
            load_soft_prompts([str(tmp_path / "a.npy"), str(tmp_path / name)], 32)
