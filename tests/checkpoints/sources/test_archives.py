import io
import tarfile
from types import SimpleNamespace

import pytest
import zstandard

from serve_app.checkpoints.checkpoint import open_checkpoint
from serve_app.checkpoints.sources import download
from serve_app.errors import CheckpointError
from tests.checkpoints.builders import assert_refused, assert_same_logits


def tar_of(folder, name, extra=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.add(folder, name)
        if extra:
            tar.addfile(extra, io.BytesIO())
    return buffer.getvalue()


def cached_files(cache):
    """But for locks, and the note of each URL's version."""
    files = (path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock")
    return [path for path in files if "urls" not in path.relative_to(cache).parts]


@pytest.fixture
def tar(mesh, tmp_path):
    return tar_of(mesh.save(tmp_path / "step_9"), "./step_9")


@pytest.fixture
def archive(tar, tmp_path):
    path = tmp_path / "step_9_slim.tar.zstd"
    path.write_bytes(zstandard.compress(tar))
    return path


@pytest.fixture
def site(archive, listen, monkeypatch):
    """Serves the archive. `faults` holds, for the next downloads, a status or "cut"."""
    monkeypatch.setattr(download, "_FIRST_PAUSE_S", 0)
    monkeypatch.setattr(download, "_CHUNK_BYTES", 1000)
    site = SimpleNamespace(body=archive.read_bytes(), tag='"1"', ranges=True, faults=[], starts=[])
    site.looks = []

    def answer(request):
        if request.headers["Range"] == "bytes=0-63":  # A look at the version.
            return (site.looks.pop(0) if site.looks else 200), {"ETag": site.tag}, site.body
        fault = site.faults.pop(0) if site.faults else None
        if isinstance(fault, int):
            return fault, {}, b""
        resumes = site.ranges and request.headers["If-Range"] == site.tag
        start = int(request.headers["Range"][len("bytes=") : -1]) if resumes else 0
        site.starts.append(start)
        size = len(site.body)
        headers = {"ETag": site.tag, "Content-Length": size - start}
        if resumes:
            headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        return 206 if resumes else 200, headers, site.body[start:][: 50_000 if fault else None]

    site.url = f"{listen(answer)}/{archive.name}"
    return site


def test_archive_on_disk_is_unpacked_once(mesh, archive, mesh_options, out, archive_cache):
    assert_same_logits(archive, mesh.logits(), out, **mesh_options)
    before = {path: path.stat().st_mtime_ns for path in cached_files(archive_cache)}
    open_checkpoint(str(archive), **mesh_options)
    assert {path: path.stat().st_mtime_ns for path in cached_files(archive_cache)} == before


def test_a_changed_archive_is_unpacked_again(archive, mesh_options, folder, expected, out):
    open_checkpoint(str(archive), **mesh_options)
    content = tar_of(folder, "models/tuned")
    # Parallel compressors write several frames.
    archive.write_bytes(zstandard.compress(content[:9000]) + zstandard.compress(content[9000:]))
    assert_same_logits(archive, expected, out)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../../../../../../../escaped", tarfile.REGTYPE),
        ("{}/escaped", tarfile.REGTYPE),
        ("model/link", tarfile.SYMTYPE),
        ("model/link", tarfile.LNKTYPE),
        ("model/pipe", tarfile.FIFOTYPE),
    ],
)
def test_an_archive_cannot_reach_outside(folder, tmp_path, archive_cache, name, kind):
    member = tarfile.TarInfo(name.format(tmp_path))
    member.type, member.linkname = kind, str(tmp_path)
    path = tmp_path / "model.tar.zstd"
    path.write_bytes(zstandard.compress(tar_of(folder, "model", member)))
    assert_refused(path, member.name, "refused")
    assert not list(tmp_path.rglob("escaped"))
    assert not cached_files(archive_cache)


@pytest.mark.parametrize("cut", ["in the frame", "between members", "everything"])
def test_truncated_archive(tar, archive, archive_cache, cut):
    boundary = tarfile.open(fileobj=io.BytesIO(tar)).getmembers()[-1].offset  # noqa: SIM115
    content = {
        "in the frame": archive.read_bytes()[:-20_000],
        "between members": zstandard.compress(tar[:boundary]),
        "everything": b"",
    }
    archive.write_bytes(content[cut])
    assert_refused(archive, "truncated")
    assert not cached_files(archive_cache)


def test_a_download_resumes_and_then_needs_no_network(mesh, site, mesh_options, out, archive_cache):
    site.faults = ["cut", 503, "cut"]
    open_checkpoint(site.url, **mesh_options)
    assert site.starts == [0, 50_000, 100_000]
    assert {path.suffix for path in cached_files(archive_cache)} == {".npz"}
    site.faults, site.looks = [503] * 10, [503] * 10
    assert_same_logits(site.url, mesh.logits(), out, **mesh_options)
    assert (len(site.faults), len(site.looks)) == (10, 9)


@pytest.mark.parametrize(
    ("change", "start"), [({}, 50_000), ({"tag": '"2"'}, 0), ({"ranges": False}, 0)]
)
def test_a_later_run_resumes_only_the_same_file(mesh, site, mesh_options, out, change, start):
    site.faults = ["cut", *[503] * 4]
    assert_refused(site.url, "HTTP 503", "resumes the download", **mesh_options)
    vars(site).update(change)
    assert_same_logits(site.url, mesh.logits(), out, **mesh_options)
    assert site.starts == [0, start]


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Date={0}&X-Amz-Signature={0}",
        "AWSAccessKeyId=key&Signature={0}&Expires={0}",
        "X-Goog-Date={0}&X-Goog-Signature={0}",
        "sp=r&st={0}&se={0}&sv=2022-11-02&sr=b&sig={0}",
        "id=7&token={0}",
    ],
)
def test_a_renewed_signature_costs_no_download(mesh, site, mesh_options, out, query):
    first, second, third = (f"{site.url}?{query.format(number)}" for number in range(3))
    site.faults = ["cut", 403]
    assert_refused(first, "HTTP 403", "renew its signature", **mesh_options)
    open_checkpoint(second, **mesh_options)
    open_checkpoint(third, **mesh_options)
    site.looks = [403]  # It has expired by the time of a restart.
    assert_same_logits(third, mesh.logits(), out, **mesh_options)
    assert site.starts == [0, 50_000]


@pytest.mark.parametrize(("query", "tag"), [("id=1", '"2"'), ("id=2", '"1"')])
def test_another_upload_or_file_is_fetched(site, mesh_options, folder, expected, out, query, tag):
    open_checkpoint(f"{site.url}?id=1", **mesh_options)
    site.body, site.tag = tar_of(folder, "tuned").ljust(len(site.body), b"\0"), tag
    assert_same_logits(f"{site.url}?{query}", expected, out)


def test_a_server_that_always_stops_short_is_given_up(site):
    site.ranges, site.faults = False, ["cut"] * 100
    assert_refused(site.url, "could not be downloaded")
    assert len(site.starts) == 5


def test_errors_keep_the_secrets_of_a_url(site):
    site.faults = [404]
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(site.url.replace("//", "//me:secret@") + "?signature=secret")
    assert str(caught.value) == f"{site.url} answered HTTP 404. Check the address"


def test_a_web_page_is_not_kept_as_the_download(site, archive_cache):
    site.body = b"<html>Please sign in</html>"
    assert_refused(site.url, "not a tar archive")
    assert not cached_files(archive_cache)
