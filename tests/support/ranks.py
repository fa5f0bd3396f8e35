"""Ranks as plain processes on loopback. Run as a module, this is one follower."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from serve_app.loading import build_engine, prepare
from serve_app.model.parallel.layout import LEADER, Seat
from serve_app.model.parallel.links import Meeting
from serve_app.model.parallel.rank import LeadingExecutor, Rank
from serve_app.model.precision import torch_dtype
from serve_app.settings.engine import EngineSettings

HOST = "127.0.0.1"


def load(rank, given):
    card, parts = prepare(EngineSettings(**given))
    seat = Seat.of(rank, card.settings)
    own = (part for index, part in enumerate(parts) if index in seat.parts(card.config))
    return card, Rank(seat, card.config, own, torch_dtype(card.dtype), card.settings)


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
            card, leader = load(LEADER, given)
            leader.links.join(meeting, HOST, card.device)
            yield (
                build_engine(card, (), LeadingExecutor(leader, [leader.executor.blocks])),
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
    card, follower = load(rank, given)
    follower.links.join(address, HOST, card.device)
    follower.follow()
