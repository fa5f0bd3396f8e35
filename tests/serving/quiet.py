"""Servers and clusters that spend little CPU time, for tests that read none of Ray's metrics."""

from benchmarks.harness.cluster import running_cluster
from benchmarks.harness.server import running_server
from tests.serving import faults

_TEN_MINUTES_MS = "600000"
_NO_TELEMETRY = {
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_metrics_report_interval_ms": _TEN_MINUTES_MS,
    "REPORTER_UPDATE_INTERVAL_MS": _TEN_MINUTES_MS,
}
# A Ray and a Serve that gptj-serve starts itself have these intervals too.
_SLOW_POLLING = {
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
}


def quiet_server(env=None, **settings):
    """Start a `running_server` whose replicas have one core each.

    Beside other tests, a second thread is seldom running when the first needs it, and a tiny
    model's steps then take many times as long.
    """
    return running_server(env=_NO_TELEMETRY | (env or {}), cpus_per_replica=1, **settings)


def quiet_cluster(*flags, **options):
    """Start a `running_cluster` whose workers can import `faults`."""
    return running_cluster(*flags, env=_NO_TELEMETRY | _SLOW_POLLING | faults.ENV, **options)
