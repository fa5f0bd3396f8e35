"""A start that cannot work ends with one message and a non-zero exit."""

import socket
from pathlib import Path

import pytest
import torch
from ray._common.utils import get_system_memory
from ray._private.utils import get_used_memory

from benchmarks.harness.server import PATIENCE, running_server
from serve_app.checkpoints.checkpoint import open_checkpoint

pytestmark = pytest.mark.ray


def failure(starts_ray=False, **settings):
    with running_server(wait=False, **settings) as server:
        assert server.process.wait(PATIENCE) == 1, server.log()
        assert not server.processes()
        log = server.log()
        assert any(Path(server.env["RAY_TMPDIR"]).glob("ray/session_*")) == starts_ray
    assert "Traceback" not in log, log
    [message] = [line for line in log.splitlines() if line.lower().startswith("error")]
    return message


def test_a_misspelt_setting():
    assert "max_replicas" in failure(max_replica=2)


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in failure(port=port)


def test_an_impossible_gpu_request(tiny_folder):
    replicas = torch.cuda.device_count() + 1
    message = failure(replicas > 1, model=tiny_folder, device="cuda", min_replicas=replicas)
    assert (f"needs {replicas} GPU(s)" if replicas > 1 else "Or use device=cpu") in message


def test_a_wrong_model_name():
    assert "EleutherAI/no-such-model" in failure(model="EleutherAI/no-such-model")


def test_too_little_memory(tiny_folder):
    assert "too little memory" in failure(True, model=tiny_folder, kv_cache_tokens=10**11)


def test_a_machine_that_fills_up_while_loading(tiny_folder):
    """The KV cache fits in memory, but takes the machine past the threshold of Ray's OOM killer."""
    used, total = get_used_memory(), get_system_memory()
    if total - used < 10e9:
        pytest.skip("needs 10 GB of free memory")
    env = {"RAY_memory_usage_threshold": str((used + 4e9) / total)}
    token_bytes = open_checkpoint(str(tiny_folder)).config.kv_bytes_per_token(4)
    message = failure(True, model=tiny_folder, kv_cache_tokens=int(5e9 / token_bytes), env=env)
    assert "the machine filled up" in message


def test_a_machine_that_is_full_from_the_start(tiny_folder):
    """Ray's OOM killer ends Serve's controller each time that it starts."""
    env = {"RAY_memory_usage_threshold": "0.001"}
    assert "the machine filled up" in failure(True, model=tiny_folder, env=env)
