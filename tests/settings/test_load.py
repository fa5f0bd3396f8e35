from pathlib import Path

import pytest

from serve_app.errors import SettingsError
from serve_app.model.config import ModelConfig
from serve_app.protocol.options import Options
from serve_app.settings.api import ApiSettings
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.engine import EngineSettings
from serve_app.settings.load import GROUPS, load_group
from serve_app.settings.resolve import choose_precision, resolve


def test_arguments_win_over_variables(monkeypatch):
    for name, value in {
        "MODEL": "123",
        "DTYPE": "float16",
        "PREFIX_LM": "true",
        "LORA": "",
    }.items():
        monkeypatch.setenv(f"GPTJ_{name}", value)
    given = {"dtype": "float32", "speculate": "0", "soft_prompts": "a.npy, b.zip"}
    assert load_group(EngineSettings, given) == EngineSettings(
        model="123", dtype="float32", prefix_lm=True, speculate=0, soft_prompts=("a.npy", "b.zip")
    )


def test_a_misspelt_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("GPTJ_MODLE", "x")
    with pytest.raises(
        SettingsError, match="GPTJ_MODLE: is not a setting; did you mean GPTJ_MODEL"
    ):
        load_group(EngineSettings, {})


def test_the_variables_of_a_kubernetes_service_are_not_settings(monkeypatch):
    for name in ("SERVICE_HOST", "SERVICE_PORT", "PORT", "PORT_8000_TCP"):
        monkeypatch.setenv(f"GPTJ_SERVE_SVC_{name}", "x")
    assert load_group(EngineSettings, {}) == EngineSettings()


def test_an_empty_key_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("GPTJ_API_KEY", "")
    with pytest.raises(SettingsError, match="api_key"):
        load_group(ApiSettings, {})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"modle": "x"}, "did you mean model"),
        ({"speculate": "many"}, "speculate: must be a whole number, not 'many'"),
        ({"speculate": "-1"}, "speculate: must be at least 0"),
        ({"prefix_lm": "perhaps"}, "prefix_lm: must be true or false"),
        ({"dtype": "fp16"}, "'auto', 'float32', 'bfloat16' or 'float16', not 'fp16'"),
    ],
)
def test_bad_values_name_the_setting(given, message):
    with pytest.raises(SettingsError, match=message):
        load_group(EngineSettings, given)


def test_options_from_text():
    given = {"stop": "a, b", "logit_bias": '{"5": 1}', "early_stopping": "true", "soft_prompt": "2"}
    wanted = {"stop": ("a, b",), "logit_bias": {5: 1.0}, "early_stopping": True, "soft_prompt": 2}
    assert Options.from_text(given) == wanted


def test_the_default_model_follows_the_hardware():
    on_gpu, on_cpu = resolve(EngineSettings(), gpu=True), resolve(EngineSettings(), gpu=False)
    assert (on_gpu.model, on_gpu.device) == ("EleutherAI/gpt-j-6b", "cuda")
    assert (on_cpu.model, on_cpu.device) == ("EleutherAI/pythia-410m", "cpu")
    assert resolve(EngineSettings(model="mine"), gpu=True).model == "mine"


def test_auto_is_16_bits_only_for_models_that_bear_it():
    shape = {"vocab_size": 50400, "layers": 28, "heads": 16, "rotary_dim": 64, "context": 2048}
    large = ModelConfig(width=4096, inner=16384, eos_token_id=50256, **shape)
    assert large.parameters == 6_050_882_784
    assert choose_precision(EngineSettings(device="cuda"), large.width) == "float16"
    assert choose_precision(EngineSettings(device="cpu"), large.width) == "bfloat16"
    assert choose_precision(EngineSettings(device="cuda"), 1024) == "float32"


@pytest.mark.parametrize(("page", "owners"), [("settings.md", GROUPS), ("decoding.md", [Options])])
def test_the_docs_list_every_name(page, owners):
    text = (Path(__file__).parents[2] / "docs/reference" / page).read_text()
    assert [
        name for owner in owners for name in owner.model_fields if f"`{name}`" not in text
    ] == []


def test_the_queue_is_long_enough_to_fill_any_batch_unless_it_is_given():
    assert [DeploymentSettings().queue_limit(batch) for batch in (0, 128, 1024)] == [512, 512, 2048]
    assert DeploymentSettings(max_queue=8).queue_limit(1024) == 8
