"""Prometheus metrics. Ray exports each on every node's metrics port as `ray_gptj_NAME`."""

from ray.serve.metrics import Counter, Gauge, Histogram

from serve_app.protocol.messages import EngineStats, Event

_TOTALS = {
    "prompt_tokens": "Prompt tokens taken in.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Sequences set aside for lack of KV blocks.",
    "drafted_tokens": "Tokens guessed by speculation.",
    "accepted_tokens": "Guessed tokens that were right.",
}
_LEVELS = {
    "waiting": "Requests queued in the engine.",
    "running": "Requests being computed.",
    "batch_size": "Sequences in the latest step.",
    "outstanding_tokens": "Tokens still to compute, which autoscaling follows.",
    "kv_blocks": "Blocks in the KV cache.",
    "kv_blocks_used": "KV blocks that requests hold.",
}
_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]


class EngineMetrics:
    def __init__(self) -> None:
        self._totals = {name: Counter(f"gptj_{name}", text) for name, text in _TOTALS.items()}
        self._levels = {name: Gauge(f"gptj_{name}", text) for name, text in _LEVELS.items()}
        self._counted = dict.fromkeys(_TOTALS, 0)
        self._first_token = Histogram(
            "gptj_first_token_seconds", "From admission to the first token.", _SECONDS
        )
        self._per_token = Histogram(
            "gptj_token_seconds", "A choice's mean time between tokens.", _SECONDS
        )

    def observe(self, events: list[Event]) -> None:
        for event in events:
            if event.first_token_seconds is not None:
                self._first_token.observe(event.first_token_seconds)
            if event.token_seconds is not None:
                self._per_token.observe(event.token_seconds)

    def publish(self, stats: EngineStats) -> None:
        for name, gauge in self._levels.items():
            gauge.set(getattr(stats, name))
        for name, counter in self._totals.items():
            total = getattr(stats, name)
            if total > self._counted[name]:
                counter.inc(total - self._counted[name])
                self._counted[name] = total


class IngressMetrics:
    def __init__(self) -> None:
        self.in_flight = Gauge("gptj_prompts_in_flight", "Prompts accepted and not yet finished.")
        self.resumes = Counter("gptj_resumes", "Requests resumed after losing their replica.")
        self.rejections = Counter("gptj_rejections", "Requests refused with 429.")
