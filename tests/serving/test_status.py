"""`gptj status`, the metrics' labels, and fairness between API keys, on a real server."""

import json
import re
import shutil
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.server import wait_for
from serve_app import Client
from tests.serving.calls import Stream, post
from tests.serving.quiet import quiet_server
from tests.support.adapters import save_adapter
from tests.support.commands import gptj
from tests.support.engines import reference
from tests.support.http import ENDLESS, Api

pytestmark = pytest.mark.ray

ADA, BOB, OPERATOR = ({"Authorization": f"Bearer {key}"} for key in ("s3cr3t", "other", "watcher"))


def test_who_used_what_and_what_it_is_doing(tiny_folder, tmp_path, capsys, monkeypatch):
    (tmp_path / "keys").write_text("s3cr3t name=ada\nother\nwatcher name=operator\n")
    for name in ("tuned", "unasked"):
        save_adapter(reference(tiny_folder), tmp_path / "live" / name, target_modules=["v_proj"])
    settings = {"api_key_file": "keys", "adapters_dir": "live", "served_names": "base"}
    settings |= {"max_queue": 6, "max_batch_size": 2}
    monkeypatch.setenv("GPTJ_API_KEY", "other")
    with quiet_server(cwd=tmp_path, model=tiny_folder, **settings) as server:
        for model in ("base", "tuned", "tuned"):
            assert post(server, [1, 2], ADA, model=model, max_tokens=3).ok
        unknown = post(server, headers=BOB, model="invented").json()["error"]["message"]
        assert unknown.startswith(
            "model: 'invented' is not served here; this server has 'base', 'tuned', 'unasked'"
        )
        config = tmp_path / "live/tuned/adapter_config.json"
        shutil.copy(config, tmp_path / "good")
        config.write_text("{")
        client = Client(server.url)
        wait_for(lambda: client.status()["adapters"]["tuned"]["error"], "the failure")
        shutil.copy(tmp_path / "good", config)
        wait_for(lambda: not client.status()["adapters"]["tuned"]["error"], "the repair")

        # One key fills the batch, the replica and the ingress, and the other is still answered.
        stream = Stream(server, [[1]] * 6, headers=ADA, **ENDLESS)
        with closing(stream.reply):
            assert post(server, headers=ADA).status_code == 429
            assert post(server, [1, 2], BOB, max_tokens=4).ok
            wait_for(lambda: client.status()["running"] == 2, "fresh figures")
            screen = gptj(capsys, "status", "--url", server.url).out
            now = json.loads(gptj(capsys, "status", "--url", server.url, "--json").out)
            page = Api(server.url).get("/metrics", headers=OPERATOR).text
            bobs = Api(server.url).get("/metrics", headers=BOB).text
            assert "gptj_usage_new_tokens_total" in bobs and '"ada"' not in bobs
        log = server.log()

    for line in [
        r"Model +base \(.* parameters, float32, cpu\)",
        r"Path +KV cache of \d+ tokens, batches of up to 2, ",
        r"Requests +2 running, 4 waiting",
        r"Whole request +.* median, .* p95",
        r"Errors +1 with 404, 1 with 429",
        r"tuned +[0-9a-f]{8} +\d+ s ago, in .* ago: tuned/adapter_config.json is not valid JSON",
        r"unasked +- +not yet +none",
    ]:
        assert re.search(f"^{line}", screen, re.MULTILINE), screen
    recent = now["recent"]
    assert recent["requests"] == 6 and now["replicas"][0]["kv_tokens_used"] > 0
    assert recent["new_tokens_per_second"] * recent["seconds"] == pytest.approx(13)

    samples = [one for family in text_string_to_metric_families(page) for one in family.samples]

    def counts(name, *labels):
        own = (one for one in samples if one.name == f"gptj_{name}")
        return {tuple(one.labels[label] for label in labels): one.value for one in own}

    assert counts("usage_new_tokens_total", "model", "key") == {
        ("base", "ada"): 3,
        ("tuned", "ada"): 6,
        ("base", ""): 4,
    }
    assert counts("request_seconds_count", "model") == {("base",): 2, ("tuned",): 2}
    assert counts("requests_total", "status", "model", "key")["429", "base", "ada"] == 1
    assert " key=ada model=tuned" in log
    assert not any(word in page + log for word in ("s3cr3t", "invented"))
