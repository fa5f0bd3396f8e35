import random
import string

import pytest

from benchmarks.features.__main__ import main
from benchmarks.features.answers import Answer, agreement
from benchmarks.features.loads import FEATURES


@pytest.mark.slow
def test_every_feature_runs_and_gives_the_peers_answers(tiny_folder, tmp_path, capsys):
    draw = random.Random(0)
    words = ("".join(draw.choices(string.ascii_lowercase, k=4)) for _ in range(5000))
    (text := tmp_path / "text.txt").write_text(" ".join(words))
    flags = f"--model {tiny_folder} --text {text} --sizes large --scale 0.1 --interfaces LLM batch"
    main([*flags.split(), "--only", *FEATURES])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "large" in line]
    assert len(rows) == 2 * len(FEATURES) - 1  # A job cannot chat.
    assert {row[-1] for row in rows} == {"100% |"}
    assert [float(row[3]) for row in rows] == sorted(float(row[3]) for row in rows)


def test_other_work_is_noticed():
    theirs = [Answer("a", 1, [-1.0])] * 4
    ours = [theirs[0], Answer("b", 1, [-1.0]), Answer("a", 2, [-1.0]), Answer("a", 1, [-1.1])]
    assert agreement(ours, theirs, sampled=False) == 0.25
    assert agreement(ours, theirs, sampled=True) == 0.5
    assert agreement(theirs[:1], theirs, sampled=False) == 0.25
