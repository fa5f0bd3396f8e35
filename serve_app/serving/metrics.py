"""Prometheus metrics: `gptj_NAME` at /metrics, and `ray_gptj_NAME` on each node's metrics port."""

from collections.abc import Iterable
from typing import Any

import prometheus_client
from prometheus_client.metrics_core import Metric as Family
from ray import serve
from ray.serve import metrics as ray_metrics

from serve_app.api.activity import CallRecord
from serve_app.api.private_metrics import Families
from serve_app.protocol.messages import EngineStats, Output

__all__ = ["EngineMetrics", "Family", "IngressMetrics", "page_of"]

_TOTALS = {
    "prompt_tokens": "Prompt tokens taken in.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Sequences preempted for lack of KV blocks.",
    "drafted_tokens": "Draft tokens proposed by speculative decoding.",
    "accepted_tokens": "Draft tokens that the model accepted.",
}
_GAUGES = {
    "waiting": "Requests queued in the engine.",
    "running": "Requests being computed.",
    "batch_size": "Sequences in the latest step.",
    "outstanding_tokens": "Tokens still to compute, which autoscaling follows.",
    "kv_blocks": "Blocks in the KV cache.",
    "kv_blocks_used": "KV blocks that requests hold.",
}
_USAGE = {
    "prompt_tokens": "Prompt tokens of finished HTTP requests.",
    "cached_tokens": "Prompt tokens of finished HTTP requests that were in the prefix cache.",
    "new_tokens": "Tokens that finished HTTP requests were sent.",
}
_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]


class _Metric:
    """One metric, recorded both for our /metrics and for Ray's metrics port."""

    def __init__(self, *sinks: Any) -> None:
        self._sinks = sinks

    def inc(self, amount: float = 1) -> None:
        for sink in self._sinks:
            sink.inc(amount)

    def set(self, value: float) -> None:
        for sink in self._sinks:
            sink.set(value)

    def observe(self, value: float) -> None:
        for sink in self._sinks:
            sink.observe(value)


class _Metrics:
    """One process's Prometheus registry."""

    def __init__(self) -> None:
        self._registry = prometheus_client.CollectorRegistry()
        self.process = serve.get_replica_context().replica_id.unique_id

    def collect(self) -> list[Family]:
        """Return this process's metrics, each with a `process` label.

        Without the label, a counter summed over the processes would fall when one of them ended.
        """
        families = list(self._registry.collect())
        for family in families:
            family.samples = [
                sample._replace(labels=sample.labels | {"process": self.process})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
        return families

    def _only_ours(self, kind: str, name: str, text: str, **options: Any) -> Any:
        """Declare a metric that appears only at /metrics."""
        options |= {"buckets": _SECONDS} if kind == "Histogram" else {}
        make = getattr(prometheus_client, kind)
        return make(f"gptj_{name}", text, registry=self._registry, **options)

    def _metric(self, kind: str, name: str, text: str) -> _Metric:
        """Declare a metric that appears at /metrics and on Ray's metrics port."""
        options = {"boundaries": _SECONDS} if kind == "Histogram" else {}
        rays = getattr(ray_metrics, kind)(f"gptj_{name}", text, **options)
        return _Metric(self._only_ours(kind, name, text), rays)


class EngineMetrics(_Metrics):
    """The metrics that a replica keeps about its engine."""

    def __init__(self) -> None:
        super().__init__()
        self._totals = {name: self._metric("Counter", name, text) for name, text in _TOTALS.items()}
        self._gauges = {name: self._metric("Gauge", name, text) for name, text in _GAUGES.items()}
        self._counted = dict.fromkeys(_TOTALS, 0)
        self._first_token = self._metric(
            "Histogram", "first_token_seconds", "From admission to the first token."
        )
        self._per_token = self._metric(
            "Histogram", "token_seconds", "A choice's mean time between tokens."
        )

    def observe(self, outputs: list[Output]) -> None:
        """Record the latencies that a choice's last output carries."""
        for output in outputs:
            if output.first_token_seconds is not None:
                self._first_token.observe(output.first_token_seconds)
            if output.token_seconds is not None:
                self._per_token.observe(output.token_seconds)

    def publish(self, stats: EngineStats) -> None:
        """Copy the engine's gauges, and advance the counters to the engine's totals."""
        for name, gauge in self._gauges.items():
            gauge.set(getattr(stats, name))
        for name, counter in self._totals.items():
            total = getattr(stats, name)
            if total > self._counted[name]:
                counter.inc(total - self._counted[name])
                self._counted[name] = total


class IngressMetrics(_Metrics):
    """The metrics that an ingress keeps about its HTTP requests."""

    def __init__(self) -> None:
        super().__init__()
        self.in_flight = self._metric(
            "Gauge", "prompts_in_flight", "Prompts accepted and not yet finished."
        )
        self.resumes = self._metric(
            "Counter", "resumes", "Requests resumed after losing their replica."
        )
        self.rejections = self._metric("Counter", "rejections", "Requests refused with 429.")
        self.failing_adapters = self._metric(
            "Gauge", "adapters_failing", "Folders of adapters_dir that are not served as they are."
        )
        self.replicas = self._only_ours("Gauge", "replicas_ready", "Replicas that take requests.")
        self._queue = self._only_ours(
            "Histogram", "queue_seconds", "From arrival to the first step."
        )
        labels = ["route", "status", "model", "key"]
        self._requests = self._only_ours(
            "Counter", "requests", "Finished HTTP requests.", labelnames=labels
        )
        self._seconds = self._only_ours(
            "Histogram", "request_seconds", "From arrival to the end.", labelnames=["model"]
        )
        self._usage = {
            name: self._only_ours("Counter", f"usage_{name}", text, labelnames=["model", "key"])
            for name, text in _USAGE.items()
        }

    def count(self, call: CallRecord) -> None:
        """Record a finished HTTP call and its token usage."""
        self._requests.labels(call.route, call.status, call.model, call.key).inc()
        if not call.model:
            return
        if call.status < 400:
            self._seconds.labels(call.model).observe(call.seconds)
        for name, counter in self._usage.items():
            if tokens := getattr(call, name):
                counter.labels(call.model, call.key).inc(tokens)

    def observe(self, outputs: list[Output]) -> None:
        """Record each finished request's time in the queue."""
        for output in outputs:
            if output.queue_seconds is not None and not output.index:
                self._queue.observe(output.queue_seconds)


def page_of(processes: Iterable[list[Family]]) -> bytes:
    """Merge several processes' metrics into one page in Prometheus's text format."""
    merged: dict[str, Family] = {}
    for family in (family for families in processes for family in families):
        if merged.setdefault(family.name, family) is not family:
            merged[family.name].samples += family.samples
    return prometheus_client.generate_latest(Families(merged.values()))
