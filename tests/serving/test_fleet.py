"""What ingresses ask of each other, and the weights' owner after a restart."""

import re
import shutil

import psutil
import pytest
import requests

from benchmarks.harness.server import running_server, wait_for
from tests.serving.calls import complete

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def model(tiny_folder, tmp_path_factory):
    return shutil.copytree(tiny_folder, tmp_path_factory.mktemp("fleet") / "model")


@pytest.fixture(scope="module")
def fleet(model):
    with running_server(model=model, ingress_replicas=3) as server:
        yield server


def test_a_frozen_ingress_costs_only_its_own_answer(fleet):
    # The kernel shares new connections among all three, so this one is opened beforehand.
    with requests.Session() as session:

        def reporting():
            page = session.get(f"{fleet.url}/metrics", timeout=60).text
            return len(re.findall(r"^gptj_replicas_ready\{", page, re.MULTILINE))

        wait_for(lambda: reporting() == 3, "every ingress")
        port = int(fleet.url.rpartition(":")[2])
        ours = {
            c.laddr for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port
        }
        frozen, _ = (
            ingress
            for ingress in fleet.processes(":Ingress")
            if ours.isdisjoint(connection.raddr for connection in ingress.net_connections())
        )
        frozen.suspend()
        try:
            counts = [reporting() for _ in range(3)]
        finally:
            frozen.resume()
    assert max(counts) == 2


def test_a_restarted_owner_does_not_serve_other_weights_under_the_old_name(fleet, model):
    options = {"temperature": 0, "max_tokens": 8}
    expected, path = complete(fleet, **options), model / "model.safetensors"
    weights = path.read_bytes()
    path.write_bytes(weights[:-2_000_000] + bytes(2_000_000))
    for process in (*fleet.processes("ray::WeightOwner"), *fleet.replicas()):
        process.kill()
    refusal = "the model's files changed after this application was deployed"
    wait_for(lambda: refusal in fleet.log(), "the refusal")
    path.write_bytes(weights)
    wait_for(fleet.healthy, "a replica")
    assert complete(fleet, **options) == expected
