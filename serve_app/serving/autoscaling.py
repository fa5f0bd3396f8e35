"""Scales the replicas by outstanding tokens, since requests differ a thousandfold in their work."""

import math
import warnings
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from serve_app.settings.deployment import DeploymentSettings

OUTSTANDING_TOKENS = "outstanding_tokens"


class TokenPolicy:
    """The autoscaling policy: one replica for each `target_tokens` of outstanding work.

    Serve applies the delays and the bounds, and starts the first replica for a request that finds
    none.
    """

    def __init__(self, target_tokens: int) -> None:
        self._target = target_tokens

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        tokens = sum((context.aggregated_metrics or {}).get(OUTSTANDING_TOKENS, {}).values())
        # Serve's count of running requests is no use: each ingress always has its stream open.
        return max(math.ceil(tokens / self._target), context.total_queued_requests > 0), {}


def autoscaling_config(settings: DeploymentSettings, max_replicas: int) -> AutoscalingConfig:
    # Every report costs CPU, so report no more often than a decision can use.
    interval = min(max(settings.upscale_delay / 2, 0.5), 2.0)
    policy = AutoscalingPolicy(
        policy_function=TokenPolicy, policy_kwargs={"target_tokens": settings.target_tokens}
    )
    with warnings.catch_warnings():
        # Ray deprecates this field in favour of environment variables that it does not read yet.
        warnings.filterwarnings("ignore", "The `metrics_interval_s` field")
        return AutoscalingConfig(
            min_replicas=settings.min_replicas,
            max_replicas=max_replicas,
            metrics_interval_s=interval,
            look_back_period_s=5 * interval,
            upscale_delay_s=settings.upscale_delay,
            downscale_delay_s=settings.downscale_delay,
            policy=policy,
        )
