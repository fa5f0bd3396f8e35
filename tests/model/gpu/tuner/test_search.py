"""The rules by which a candidate wins, on given times."""

import math
import time
from pathlib import Path

import pytest
import torch

from serve_app.model.gpu.candidates import candidates
from serve_app.model.gpu.tuner.child import CallFailed, TooSlow
from serve_app.model.gpu.tuner.search import Search, proven_speed_up
from serve_app.model.gpu.tuner.trials import Lineup
from serve_app.model.gpu.tuning import ONE_QUERY, ONE_ROW, ROW_COUNTS, SLOTS, tuning_for

pytestmark = pytest.mark.gpu

DEFAULTS = tuning_for((9, 0), torch.float16)
TILES = {slot: candidates(slot, DEFAULTS, tensor_cores=True) for slot in SLOTS}
LINEUP = Lineup("a card", DEFAULTS, TILES, Path())


def times(*workloads):
    """Return the times of a default that takes one second, paired with the candidate's, by
    round.
    """
    return {str(index): [(1, own) for own in rounds] for index, rounds in enumerate(workloads)}


def searched(seconds, deadline=math.inf):
    search = Search(LINEUP, lambda slot, tile, _: times([seconds(slot, tile)] * 3), deadline)
    return search, len(list(search.run()))


@pytest.mark.parametrize(
    ("workloads", "speed_up"),
    [
        ([[0.5, 0.8, 0.5]], 1.25),
        ([[0.25] * 3, [1.0] * 3], 2),
        ([[0.98] * 3], 1),
        ([[0.5, 1.0, 0.5]], 1),
        ([[0.1] * 3, [1.05] * 3], 1),
    ],
    ids=["its worst round", "a mean", "within noise", "not in every round", "slower on one"],
)
def test_a_gain_counts_only_if_it_is_clear_in_every_round(workloads, speed_up):
    assert proven_speed_up(times(*workloads)) == pytest.approx(speed_up)


def test_the_fastest_of_each_kernels_candidates_wins():
    fastest = {("decode", TILES["decode"][1]): 0.9, ("decode", TILES["decode"][3]): 0.6}
    fastest |= {("decode", TILES["decode"][4]): 0.7, ("prefill", None): 0.8}
    search, tried = searched(lambda *trial: fastest.get(trial, 1.0))
    expected = DEFAULTS.with_tile("decode", TILES["decode"][3]).with_tile("prefill", None)
    assert search.tuning() == expected and tried == sum(map(len, TILES.values()))


def test_it_finds_the_rows_at_which_one_product_gives_way_to_the_next():
    def seconds(slot, tile):
        if slot not in ROW_COUNTS or tile == DEFAULTS.tile(slot):
            return 1
        return {ONE_ROW: 0.3 * slot, None: 100 / slot}.get(tile, 2)

    tuning = searched(seconds)[0].tuning()
    assert [tuning.product_tile(rows) for rows in (2, 65, 3000)] == [ONE_ROW, None, None]
    assert all(tuning.product_tile(rows) == DEFAULTS.product_tile(rows) for rows in (3, 64))


def test_a_gain_that_does_not_repeat_is_not_kept():
    lucky = {("decode", ONE_QUERY): 0.5}
    assert searched(lambda *trial: lucky.pop(trial, 1.0))[0].tuning() == DEFAULTS and not lucky


def test_a_candidate_that_fails_or_hangs_is_passed_over():
    def seconds(slot, tile):
        if (slot, tile) == ("decode", ONE_QUERY):
            raise CallFailed("Disagreement")
        if (slot, tile) == ("prefill", None):
            raise TooSlow("late")
        return 0.5 if (slot, tile) == (1, ONE_ROW) else 1

    search, _ = searched(seconds)
    assert [failure.cause for failure in search.failures] == ["Disagreement", "late"]
    assert search.tuning() == DEFAULTS.with_tile(1, ONE_ROW)


def test_nothing_wins_against_a_default_that_could_not_be_timed():
    def seconds(slot, tile):
        if (slot, tile) == ("decode", DEFAULTS.decode):
            raise CallFailed("OutOfResources")
        return 0.5 if slot == "decode" else 1

    search, _ = searched(seconds)
    assert search.tuning() == DEFAULTS and "decode" not in search.choices


def test_at_the_deadline_it_keeps_the_winners_so_far():
    def seconds(slot, tile):
        if (slot, tile) == ("shared", TILES["shared"][1]):
            raise TooSlow("late")
        return 1 if tile == DEFAULTS.tile(slot) else 0.5

    search, tried = searched(seconds, deadline=time.monotonic())
    assert tried == len(SLOTS) + 1 and not search.failures
    assert search.tuning() == DEFAULTS.with_tile("decode", ONE_QUERY)


@pytest.mark.parametrize("tensor_cores", [False, True])
def test_the_default_and_torchs_own_way_are_always_candidates(tensor_cores):
    defaults = tuning_for((8, 6) if tensor_cores else (7, 5), torch.float16)
    for slot in SLOTS:
        tiles = candidates(slot, defaults, tensor_cores)
        assert tiles[0] == defaults.tile(slot)
        assert (None in tiles) == (slot not in ("decode", "shared"))
