from types import SimpleNamespace

import pytest

from serve_app.serving.autoscaling import OUTSTANDING_TOKENS, TokenPolicy, autoscaling_config
from serve_app.settings.deployment import DeploymentSettings


@pytest.mark.parametrize(
    ("tokens", "queued", "replicas"),
    [
        (None, 0, 0),
        (None, 1, 1),
        ([0, 0], 0, 0),
        ([0.2], 0, 1),
        ([600, 400], 0, 1),
        ([600, 401], 0, 2),
        ([9000], 5, 9),
    ],
)
def test_replicas_follow_tokens_and_open_feeds_do_not_count(tokens, queued, replicas):
    metrics = tokens and {OUTSTANDING_TOKENS: dict(enumerate(tokens))}
    context = SimpleNamespace(
        aggregated_metrics=metrics, total_queued_requests=queued, total_num_requests=2 + queued
    )
    assert TokenPolicy(1000)(context)[0] == replicas


def test_the_settings_reach_serve():
    config = autoscaling_config(
        DeploymentSettings(min_replicas=0, upscale_delay=3, downscale_delay=7), 5
    )
    assert (config.min_replicas, config.max_replicas) == (0, 5)
    assert (config.upscale_delay_s, config.downscale_delay_s) == (3, 7)
