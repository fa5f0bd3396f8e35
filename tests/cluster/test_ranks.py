"""Pipeline and tensor parallelism, two ways each, behind a real `serve run`."""

import pytest
import requests

from benchmarks.harness.server import running_server, wait_for
from serve_app.cluster.ranks import bundles
from serve_app.settings.engine import EngineSettings
from tests.support.engines import STORY, load_engine, run


def test_each_rank_has_a_gpu_of_its_own():
    settings = EngineSettings(device="cuda", tensor_parallel=2, pipeline_parallel=2)
    assert bundles(settings, {"CPU": 1, "GPU": 1}) == [{"CPU": 1, "GPU": 1}] + [{"GPU": 1}] * 3


@pytest.mark.ray
def test_ranks_give_one_ranks_text_and_a_dead_one_gets_the_replica_replaced(trained_folder):
    options = {"max_tokens": 12, "temperature": 0}
    (expected,) = run(load_engine(trained_folder), STORY, **options)
    with running_server(model=trained_folder, tensor_parallel=2, pipeline_parallel=2) as server:

        def complete():
            body = {"prompt": STORY, **options}
            reply = requests.post(f"{server.url}/v1/completions", json=body, timeout=500)
            assert reply.ok, reply.text
            return reply.json()["choices"][0]["text"]

        assert complete() == expected.text
        followers = server.processes("ray::Follower")
        assert len(followers) == 3
        old = {*followers, *server.replicas()}

        # No request is running, so only the health check can notice.
        followers[0].kill()
        wait_for(lambda: not old & set(server.processes()), "the old replica and its ranks to end")
        assert complete() == expected.text
        assert "died" in server.log()
