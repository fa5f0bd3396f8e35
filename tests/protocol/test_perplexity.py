import math

import numpy as np
import pytest

from serve_app.protocol.perplexity import PerplexityMeter


@pytest.mark.parametrize("texts", [6, 60])
def test_the_interval_holds_the_truth_19_times_in_20_though_a_texts_tokens_are_alike(texts):
    draw = np.random.default_rng(0)
    held = 0
    for _ in range(600):
        meter = PerplexityMeter()
        for _ in range(texts):
            meter.add(draw.normal(draw.normal(-3, 0.5), 1, draw.integers(20, 40)).tolist())
        _, low, high = meter.estimate()
        held += low < math.exp(3) < high
    assert 0.92 < held / 600 < 0.98


def test_too_little_text_has_no_interval():
    meter = PerplexityMeter()
    meter.add([-1.0, -3.0])
    assert meter.estimate() == (math.exp(2), None, None)
