"""Adapters behind a real server: listed ones, and a folder that changes."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness.server import running_server, wait_for
from tests.serving.calls import Stream, complete, post
from tests.support.adapters import peft_greedy, save_kinds
from tests.support.engines import random_ids, reference
from tests.support.http import Api

pytestmark = pytest.mark.ray

PROMPT = random_ids(20)
GREEDY = {"temperature": 0, "max_tokens": 8}


def test_listed_added_replaced_and_broken_adapters_and_a_lost_replica(tiny_folder, tmp_path):
    models = save_kinds(reference(tiny_folder), tmp_path)
    expected = {name: peft_greedy(model, PROMPT, 8) for name, model in models.items()}
    (live := tmp_path / "live").mkdir()
    settings = {"adapters": "narrow,named=biased", "adapters_dir": "live", "max_loaded_adapters": 2}
    with running_server(cwd=tmp_path, model=tiny_folder, served_names="base", **settings) as server:
        api = Api(server.url)

        def tokens(name):
            return complete(server, PROMPT, model=name, **GREEDY)[0][1]

        for name in ("mine", str(tmp_path / "wide"), "../wide"):
            assert post(server, model=name).status_code == 404
        shutil.copytree(tmp_path / "wide", live / "mine")
        shutil.copytree(tmp_path / "wide", live / "bad")
        (live / "bad/adapter_config.json").write_text("{")
        (live / "mine/chat_template.jinja").write_text("{{ messages[0].content }}")
        with ThreadPoolExecutor() as pool:
            found = list(pool.map(tokens, ["base", "narrow", "named", "mine"] * 3))
        assert found == [expected[name] for name in (None, "narrow", "biased", "wide")] * 3
        parents = {model["id"]: model["parent"] for model in api.get("/v1/models").json()["data"]}
        assert parents == {"base": None} | dict.fromkeys(["narrow", "named", "bad", "mine"], "base")
        broken = post(server, model="bad")
        assert broken.status_code == 500 and str(tmp_path) not in broken.text
        assert "bad/adapter_config.json is not valid JSON" in broken.text

        [(text, _)] = complete(server, "Hi", model="mine", **GREEDY)
        talk = [{"role": "user", "content": "Hi"}]
        chat = api.ask("/v1/chat/completions", model="mine", messages=talk, **GREEDY)
        assert (chat["model"], chat["choices"][0]["message"]["content"]) == ("mine", text)
        tgi = api.ask(
            "/generate", inputs="Hi", parameters={"adapter_id": "mine", "max_new_tokens": 8}
        )
        assert tgi["generated_text"] == text
        scores = [api.ask("/score", text="Hi", model=name) for name in ("mine", "base")]
        assert scores[0] != scores[1]

        # A stream that began under the old weights ends under them, even on a new replica.
        long = {"model": "mine", "seed": 1, "max_tokens": 1500}
        undisturbed, stream = complete(server, **long), Stream(server, **long)
        [replica] = server.replicas()
        replica.kill()
        shutil.copytree(tmp_path / "narrow", live / "mine", dirs_exist_ok=True)
        wait_for(lambda: tokens("mine") == expected["narrow"], "the new weights")
        assert stream.finish() == undisturbed
        assert "is resumed" in server.log()

        [owner] = server.processes("ray::WeightOwner")
        owner.kill()
        assert tokens("named") == expected["biased"]
