"""A file of keys, changed under a running server."""

import pytest

from serve_app.api.keys import Keys
from serve_app.errors import SettingsError
from serve_app.settings.api import ApiSettings
from tests.support.http import serving


def accepted(server):
    def status(key):
        return server.get("/metrics", headers={"Authorization": f"Bearer {key}"}).status_code

    return [key for key in ("fixed", "old", "new", "") if status(key) == 200]


def test_keys_rotate_and_a_broken_file_opens_nothing(api, tmp_path):
    (file := tmp_path / "keys").write_text("old\n")
    with serving(api.upstream, api_key="fixed", api_key_file=file) as server:
        assert accepted(server) == ["fixed", "old"]
        for text, keys in [
            ("old\nnew", ["old", "new"]),
            ("", []),
            ("a b\nnew", []),
            ("new", ["new"]),
        ]:
            file.write_text(text)
            assert accepted(server) == ["fixed", *keys]
        file.unlink()
        assert accepted(server) == ["fixed"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (file := tmp_path / "keys").write_bytes("old \r\n\r\n# Zoë's\r\n\tnew".encode(encoding))
    keys = Keys(ApiSettings(api_key_file=file))
    assert [keys.accept(key) for key in ("old", "new", "#", "")] == [True, True, False, False]


@pytest.mark.parametrize(
    ("data", "words"),
    [(None, "cannot be read"), (b"# none\n", "has no keys"), (b"a\ns3cr3t key", "line 2 of")],
)
def test_a_bad_file_stops_the_start_and_is_not_quoted(tmp_path, data, words):
    if data:
        (tmp_path / "keys").write_bytes(data)
    with pytest.raises(SettingsError, match=words) as refusal:
        Keys(ApiSettings(api_key_file=tmp_path / "keys"))
    assert "s3cr3t k" not in str(refusal.value).replace(str(tmp_path), "")
