"""Which replicas a group may use after a loss."""

from types import SimpleNamespace

import pytest

from serve_app.serving.dispatch import quarantine
from serve_app.serving.dispatch.quarantine import Quarantine
from serve_app.serving.dispatch.replica_client import ReplicaLostError

READY = ["oldest", "newer"]
CRASH = ReplicaLostError("it died", node="a")


def test_a_suspect_is_kept_off_the_oldest_until_the_fleet_has_had_time(monkeypatch):
    clock = [0]
    monkeypatch.setattr(quarantine, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    rules = Quarantine(max_resumes=3)
    rules.record_loss("suspect", CRASH, 2)
    assert rules.allowed("suspect", READY) == ["newer"]
    assert rules.allowed("suspect", ["oldest"]) == []
    assert rules.allowed("another", READY) == READY
    clock[0] = 121
    assert rules.allowed("suspect", ["oldest"]) == ["oldest"]


def test_the_only_replica_of_a_fleet_is_allowed():
    rules = Quarantine(max_resumes=3)
    rules.record_loss("suspect", CRASH, 1)
    assert rules.allowed("suspect", ["only"]) == ["only"]


def test_a_loss_that_no_request_caused_restricts_nobody():
    rules = Quarantine(max_resumes=3)
    rules.record_loss("preempted", ReplicaLostError("it was preempted", blameless=True), 2)
    rules.record_loss("on a lost machine", CRASH, 2)
    rules.acquit({"b"})
    assert rules.allowed("on a lost machine", READY) == ["newer"]
    rules.acquit({"a"})
    assert rules.allowed("preempted", READY) == rules.allowed("on a lost machine", READY) == READY


@pytest.mark.parametrize("max_resumes", [0, 1, 3])
def test_a_group_is_resumed_as_often_as_it_may_be(max_resumes):
    rules = Quarantine(max_resumes)
    answers = [rules.record_loss("group", CRASH, 2) for _ in range(max_resumes + 1)]
    assert answers == [True] * max_resumes + [False]


def test_last_attempts_go_one_at_a_time():
    rules = Quarantine(max_resumes=2)
    for group in ("first", "second") * 2:
        rules.record_loss(group, CRASH, 1)
    rules.note_placed("first")
    assert (rules.allowed("first", ["only"]), rules.allowed("second", ["only"])) == (["only"], [])
    assert rules.forget("first")
    assert rules.allowed("second", ["only"]) == ["only"]
