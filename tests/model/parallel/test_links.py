"""Real ranks over torch.distributed, with no Ray."""

import os
from unittest.mock import patch

import psutil
import pytest
import torch

from serve_app.model.parallel.links import configure_nccl
from serve_app.model.parallel.rank import RankFailure
from tests.support.engines import STORY, ask, load_engine, run, run_together
from tests.support.ranks import engine_with_followers

KINDS = ["tensor_parallel", "pipeline_parallel"]


def texts(engine):
    asks = [
        {"prompt": STORY, "temperature": 0},
        {"prompt": "one two three four one two three four one two", "temperature": 0},
        {"prompt": "Once upon a time", "seed": 3, "n": 2},
        {"prompt": "The capital of France", "num_beams": 2},
        {"prompt": STORY, "temperature": 0, "attention_window": 16},
    ]
    requests = [ask(engine, max_tokens=8, **options) for options in asks]
    return [choice.text for choices in run_together(engine, requests) for choice in choices]


def listening(pid):
    sockets = psutil.Process(pid).net_connections()
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.fixture(scope="module")
def expected(trained_folder):
    return texts(load_engine(trained_folder))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_give_one_ranks_text_on_loopback_until_one_dies(trained_folder, expected, kind):
    earlier = listening(os.getpid())
    with engine_with_followers(trained_folder, max_step_tokens=64, **{kind: 2}) as started:
        engine, (follower,) = started
        assert texts(engine) == expected

        opened = (listening(os.getpid()) - earlier) | listening(follower.pid)
        assert {address.ip for address in opened} == {"127.0.0.1"}

        follower.kill()
        with pytest.raises(RankFailure):
            run(engine, STORY, max_tokens=50, ignore_eos=True)


@pytest.mark.parametrize(("card", "disabled"), [("GeForce RTX 4090", "1"), ("A10G", None)])
def test_peer_access_is_off_for_gpus_that_hang_with_it(tmp_path, card, disabled):
    smi = tmp_path / "nvidia-smi"
    smi.write_text(
        f"#!/bin/sh\ncase $1 in *driver*) echo 535.54.03;; *) printf '2, {card}\\n2, {card}';; esac"
    )
    smi.chmod(0o755)
    with patch.dict(os.environ, {"PATH": str(tmp_path)}, clear=True):
        configure_nccl()
        assert os.environ.get("NCCL_P2P_DISABLE") == disabled


@pytest.mark.parametrize(("chosen", "used"), [({}, "0"), ({"NCCL_NVLS_ENABLE": "1"}, "1")])
def test_nvswitch_multicast_is_off_unless_asked_for(tmp_path, chosen, used):
    with patch.dict(os.environ, {"PATH": str(tmp_path)} | chosen, clear=True):
        configure_nccl()
        assert os.environ["NCCL_NVLS_ENABLE"] == used


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("kind", KINDS)
def test_two_gpus_give_one_ranks_text(offline_folder, kind):
    with engine_with_followers(offline_folder, device="cuda", **{kind: 2}) as (engine, _):
        assert texts(engine) == texts(load_engine(offline_folder))
