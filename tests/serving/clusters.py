"""Clusters for the tests, which spend as little CPU time as they can on Ray's own telemetry."""

from benchmarks.harness.cluster import running_cluster
from tests.serving import faults

_TEN_MINUTES = "600000"
_QUIET = {
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_metrics_report_interval_ms": _TEN_MINUTES,
    "REPORTER_UPDATE_INTERVAL_MS": _TEN_MINUTES,
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
}


def quiet_cluster(*flags, **options):
    """Start a `running_cluster` whose workers can import `faults`. It exports no Ray metrics."""
    return running_cluster(*flags, env=_QUIET | faults.ENV, **options)
