import pytest

from serve_app.errors import SettingsError
from serve_app.serving.application import build
from serve_app.serving.launcher import exposure, start
from serve_app.serving.launcher.exposure import Address
from serve_app.settings.api import ApiSettings
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.load import load_group

BOTH_WAYS = "GPTJ_API_KEY.* allow_anonymous=true"


def check_proxy(real, **given):
    exposure.check_proxy(Address(real, 8000), load_group(DeploymentSettings, given))


@pytest.mark.parametrize(
    ("real", "asked"), [("0.0.0.0", "127.0.0.1"), ("::", "10.0.0.5"), ("10.0.0.5", "localhost")]
)
def test_an_address_wider_than_asked_for_is_refused(real, asked):
    with pytest.raises(SettingsError, match=r"more than .* http_options: \{host: "):
        check_proxy(real, host=asked, port=8123)


def test_a_variable_asks_as_much_as_an_argument(monkeypatch):
    monkeypatch.setenv("GPTJ_HOST", "127.0.0.1")
    with pytest.raises(SettingsError, match="Serve listens on 0"):
        check_proxy("0.0.0.0")


def test_otherwise_the_real_address_is_the_one_described(capsys):
    check_proxy("127.0.0.1", host="0.0.0.0")
    assert "at http://127.0.0.1:8000, so host and port have no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("address", "host"),
    [
        (Address("0.0.0.0", 8000), "0.0.0.0"),
        (Address("gpu-box", 8000), "gpu-box"),
        (Address("0.0.0.0", 8000, hides_callers=True), "127.0.0.1"),
    ],
)
def test_a_start_for_other_machines_needs_a_key_or_to_be_open(address, host, capsys):
    settings = DeploymentSettings(host=host)
    with pytest.raises(SettingsError, match=BOTH_WAYS):
        exposure.check_keyless(address, ApiSettings(), settings)
    for way in ({"api_key": "sesame"}, {"api_key_file": "keys"}, {"allow_anonymous": True}):
        exposure.check_keyless(address, ApiSettings(**way), settings)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("address", "remark"),
    [
        (Address("localhost", 8000), False),
        (Address("::1", 8000, hides_callers=True), False),
        (Address("0.0.0.0", 8000), True),
    ],
)
def test_a_start_for_this_machine_needs_no_key(address, remark, capsys):
    exposure.check_keyless(address, ApiSettings(), DeploymentSettings())
    assert ("only this machine is answered" in capsys.readouterr().err) == remark


def test_a_key_in_a_runtime_env_is_refused_before_anything_connects():
    command = start.Command(ray_options={"runtime_env": {"env_vars": {"GPTJ_API_KEY": "s3cr3t"}}})
    with pytest.raises(SettingsError, match="api_key_file") as refusal:
        build({"not_a_setting": "so that nothing starts in any case"}, command)
    assert "s3cr3t" not in str(refusal.value)


def test_the_heads_key_is_used_unless_one_is_given():
    head = {"GPTJ_API_KEY": "head"}
    assert exposure.with_keys_of(head, ApiSettings()).api_key == "head"
    assert exposure.with_keys_of(head, ApiSettings(api_key="own")).api_key == "own"
    with pytest.raises(SettingsError, match="not empty"):
        exposure.with_keys_of({"GPTJ_API_KEY": ""}, ApiSettings())
    with pytest.raises(SettingsError, match="allow_anonymous"):
        exposure.with_keys_of(head, ApiSettings(allow_anonymous=True))


def test_ray_client_is_refused_before_anything_connects():
    with pytest.raises(SettingsError, match="serve deploy"):
        start.refuse_ray_client(start.Command(address="ray://127.0.0.1:10001"))
