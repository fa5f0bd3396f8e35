"""Runs parallel ranks as plain processes on loopback. Run as a module, it is one follower rank."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from serve_app.loading import build_engine, prepare
from serve_app.model.parallel.layout import LEADER, RankLayout
from serve_app.model.parallel.links import Meeting
from serve_app.model.parallel.rank import LeadingRunner, Rank
from serve_app.model.precision import torch_dtype
from serve_app.settings.engine import EngineSettings

HOST = "127.0.0.1"


def load(rank, given):
    info, parts = prepare(EngineSettings(**given))
    layout = RankLayout.of(rank, info.settings)
    own = (part for index, part in enumerate(parts) if index in layout.parts(info.config))
    return info, Rank(layout, info.config, own, torch_dtype(info.dtype), info.settings)


@contextmanager
def engine_with_followers(folder, **settings):
    given = {"model": str(folder), "device": "cpu", "kv_cache_tokens": 2048} | settings
    meeting = Meeting(HOST)
    followers = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps([rank, meeting.address, given])],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        for rank in range(LEADER + 1, EngineSettings(**given).ranks)
    ]
    try:
        with patch.dict(os.environ):
            info, leader = load(LEADER, given)
            leader.links.join(meeting, HOST, info.device)
            yield (
                build_engine(info, (), LeadingRunner(leader, [leader.runner.blocks])),
                followers,
            )
    finally:
        for follower in followers:
            follower.kill()
            follower.wait()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


if __name__ == "__main__":
    rank, address, given = json.loads(sys.argv[1])
    if given["device"] == "cuda":
        torch.cuda.set_device(rank)
    info, follower = load(rank, given)
    follower.links.join(address, HOST, info.device)
    follower.follow()
