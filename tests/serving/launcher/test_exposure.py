import pytest
from ray.serve.schema import ServeDeploySchema

from serve_app.errors import SettingsError
from serve_app.serving.launcher import exposure, start
from serve_app.settings.api import ApiSettings
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.load import load_group

CONFIG_FILES_DEFAULT = ServeDeploySchema(applications=[]).model_dump()


def address(real=None, **given):
    serve = {"http_options": {"host": real, "port": 8000}} if real else CONFIG_FILES_DEFAULT
    return exposure.proxy_address(serve, load_group(DeploymentSettings, given))


@pytest.mark.parametrize(
    ("real", "asked"), [(None, "127.0.0.1"), ("::", "10.0.0.5"), ("10.0.0.5", "localhost")]
)
def test_an_address_wider_than_asked_for_is_refused(real, asked):
    with pytest.raises(SettingsError, match=r"more than .* http_options: \{host: "):
        address(real, host=asked, port=8123)


def test_a_variable_asks_as_much_as_an_argument(monkeypatch):
    monkeypatch.setenv("GPTJ_HOST", "127.0.0.1")
    with pytest.raises(SettingsError, match="Serve listens on 0"):
        address()


def test_otherwise_the_real_address_is_the_one_described(capsys):
    assert address("127.0.0.1", host="0.0.0.0").url("/a") == "http://127.0.0.1:8000/a"
    assert "have no effect" in capsys.readouterr().err
    exposure.warn_if_exposed(address().host, ApiSettings())
    assert "listening on 0.0.0.0 with no API key" in capsys.readouterr().err
    exposure.warn_if_exposed(address().host, ApiSettings(api_key_file="keys"))
    assert capsys.readouterr().err == ""


def test_the_heads_key_is_used_unless_one_is_given():
    head = {"GPTJ_API_KEY": "head"}
    assert exposure.with_keys_of(head, ApiSettings()).api_key == "head"
    assert exposure.with_keys_of(head, ApiSettings(api_key="own")).api_key == "own"
    with pytest.raises(SettingsError, match="not empty"):
        exposure.with_keys_of({"GPTJ_API_KEY": ""}, ApiSettings())


def test_ray_client_is_refused_before_anything_connects():
    with pytest.raises(SettingsError, match="serve deploy"):
        start.refuse_ray_client(start.Command(address="ray://127.0.0.1:10001"))
