"""Real ranks over torch.distributed, with no Ray."""

import os
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch

from serve_app.model.parallel.links import configure_nccl
from serve_app.model.parallel.rank import RankFailure
from serve_app.model.residual import Read, Taps
from tests.support.engines import STORY, ask, load_engine, run, run_together
from tests.support.ranks import engine_with_followers
from tests.support.taps import (
    assert_same_insides,
    every_kind_of_edit,
    looking_inside,
    prompts_batch,
    random_edit,
)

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


def tapped_steps(engine):
    """Run steps that stop before, at and after layer 3, where two stages of pythia-70m meet.

    The last step's first sequence overflows. The steps overwrite KV blocks, so run them first.
    """
    batch = prompts_batch([5, 2])
    edits = [*every_kind_of_edit(6, 7, 512), random_edit(3, "add", [1, 6], 512)]
    results = []
    for depth, more in [(2, []), (3, []), (6, []), (6, [random_edit(1, "add", [3], 512, 1e20)])]:
        reads = [Read(layer, np.array([6, 1])) for layer in (6, 0, 3, 4, 2) if layer <= depth]
        results.append(engine.runner.run(replace(batch, taps=Taps(edits + more, reads, depth))))
    return torch.cat(results)


def insides(engine):
    return run_together(engine, looking_inside(engine, [510, 5347, 273, 6181, 310], 6, 512))


def listening(pid):
    sockets = psutil.Process(pid).net_connections()
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.fixture(scope="module")
def expected(trained_folder):
    engine = load_engine(trained_folder)
    return tapped_steps(engine), texts(engine), insides(engine)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_give_one_ranks_text_on_loopback_until_one_dies(trained_folder, expected, kind):
    earlier = listening(os.getpid())
    with engine_with_followers(trained_folder, max_step_tokens=64, **{kind: 2}) as started:
        engine, (follower,) = started
        states = tapped_steps(engine)
        torch.testing.assert_close(states, expected[0], atol=2e-3, rtol=1e-3, equal_nan=True)
        assert texts(engine) == expected[1]
        assert_same_insides(insides(engine), expected[2], atol=1e-2)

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
