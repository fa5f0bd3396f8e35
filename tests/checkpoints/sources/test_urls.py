"""The URL of one weights file, from a small web server on loopback."""

import hashlib
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.sources import download
from serve_app.errors import OutageError
from tests.checkpoints.builders import (
    END,
    as_pickle,
    assert_refused,
    assert_same_logits,
    byte_tokenizer,
    edit_json,
    logits,
    save,
    small_gptj,
)
from tests.checkpoints.quantised_builders import Kind, save_ggml


@pytest.fixture
def site(folder, listen, monkeypatch):
    """Serves `folder`. `status(name)` may give a failure, and `absent` answers other names."""
    monkeypatch.setattr(download, "_FIRST_PAUSE_S", 0)
    site = SimpleNamespace(folder=folder, downloaded=[], absent=(404, {}, b""))
    site.status = lambda name: 200

    def answer(request):
        name = unquote(urlsplit(request.path).path).removeprefix("/files/")
        if site.status(name) != 200:
            return site.status(name), {}, b""
        if not (site.folder / name).exists():
            return site.absent
        body = (site.folder / name).read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        if request.headers["Range"] == "bytes=0-63":
            return 206, headers | {"Content-Range": f"bytes 0-63/{len(body)}"}, body[:64]
        site.downloaded.append(name)
        return 200, headers, body

    site.url = f"{listen(answer)}/files"
    return site


@pytest.fixture
def ggml(site, model, tmp_path):
    """The model that the site's one weights file stands for."""
    site.folder = tmp_path / "ggml"
    site.folder.mkdir()
    return save_ggml(model, site.folder / "my model.bin", Kind.Q4_0)


def test_a_ggml_file_is_fetched_once_and_then_needs_no_network(site, ggml, out):
    open_checkpoint(f"{site.url}/my%20model.bin?Signature=1")
    open_checkpoint(f"{site.url}/my%20model.bin?Signature=2")
    assert site.downloaded == ["my model.bin", "tokenizer.json"]
    site.status = lambda name: 503
    assert_same_logits(f"{site.url}/my%20model.bin?Signature=3", logits(ggml), out)


def test_a_file_that_has_been_removed_is_not_served_from_the_cache(site, ggml):
    open_checkpoint(url := f"{site.url}/my%20model.bin")
    (site.folder / "my model.bin").unlink()
    assert_refused(url, "404")


@pytest.mark.parametrize("others", ["forbidden", "a page", "the same file"])
def test_whatever_a_server_answers_for_other_names(site, ggml, out, others):
    site.absent = {
        "forbidden": (403, {}, b""),
        "a page": (200, {"Content-Type": "text/html"}, b"<html>Welcome</html>"),
        "the same file": (200, {}, (site.folder / "my model.bin").read_bytes()),
    }[others]
    assert_same_logits(f"{site.url}/my%20model.bin", logits(ggml), out)


def test_a_link_that_does_not_end_in_the_files_name(site, ggml, out):
    (site.folder / "my model.bin").rename(site.folder / "download")
    options = {"tokenizer": str(site.folder)}
    assert_same_logits(f"{site.url}/download?id=7", logits(ggml), out, **options)


def test_a_pickle_with_its_config_and_an_older_tokenizer_beside_it(site, expected, out):
    as_pickle(site.folder)
    (site.folder / "tokenizer.json").unlink()
    byte_tokenizer().model.save(str(site.folder))
    (site.folder / "added_tokens.json").write_text(f'{{"<|endoftext|>": {END}}}')
    assert_same_logits(f"{site.url}/pytorch_model.bin", expected, out)


def test_new_shards_under_the_same_index_are_fetched(site, model, tmp_path, out):
    site.folder = save(model, tmp_path / "sharded", max_shard_size="50KB")
    open_checkpoint(url := f"{site.url}/model.safetensors.index.json")
    other = small_gptj(seed=1)
    save(other, site.folder, max_shard_size="50KB")
    assert_same_logits(url, logits(other), out)


def test_weights_are_not_fetched_without_their_config(site):
    (site.folder / "config.json").unlink()
    assert_refused(f"{site.url}/model.safetensors?Signature=secret", "files/ has no config.json")
    assert_refused(f"{site.url}/model.Q4_0.gguf", "GGUF")
    assert site.downloaded == []


def test_an_outage_does_not_pass_for_the_lack_of_a_file(site):
    edit_json(site.folder / "generation_config.json", eos_token_id=[END, 7])
    site.status = lambda name: 503 if name == "generation_config.json" else 200
    with pytest.raises(OutageError):
        open_checkpoint(f"{site.url}/model.safetensors")
    site.status = lambda name: 200
    assert open_checkpoint(f"{site.url}/model.safetensors").other_end_tokens == (7,)


@pytest.mark.parametrize("url", ["http://[broken/model.bin", "http:///model.bin"])
def test_a_malformed_url(site, url):
    assert_refused(url, "Check")
