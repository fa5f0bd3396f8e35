"""Settings of the Ray Serve deployment: where it listens, how it scales and how it recovers."""

import re
from typing import Any

from serve_app.errors import SettingsError
from serve_app.settings.declared import Declared, Texts, described

_SHORTEST_SILENCE = 9
_LONGEST_SILENCE = 30
_SHORTEST_QUEUE = 512
HTTP_SETTINGS = ("host", "port", "metrics_port", "reader_timeout")
"""The settings here that mean nothing to a deployment with no routes."""
_PAIRS = {
    "node_labels": ("KEY=VALUE", r"[\w./-]+=[\w.-]+"),
    "replica_resources": (
        "NAME=AMOUNT, for a resource other than CPU, GPU or memory",
        r"(?!(CPU|GPU|memory)=)[^=\s]+=\d+(\.\d+)?",
    ),
}


class DeploymentSettings(Declared):
    host: str = described("127.0.0.1", "The address to listen on.")
    port: int = described(8000, "The port to listen on.", ge=1, le=65535)
    metrics_port: int | None = described(
        None, "Prometheus port of a local Ray. Default: any free one.", ge=1, le=65535
    )
    min_replicas: int = described(1, "Fewest replicas; 0 lets an idle service sleep.", ge=0)
    max_replicas: int | None = described(
        None, "Most replicas. Default: one per GPU, or one per node on CPUs.", ge=1
    )
    cpus_per_replica: float | None = described(
        None, "Cores for each replica. Default: 1 beside a GPU, else an equal share.", ge=0.01
    )
    accelerator_type: str | None = described(None, "Ray's name for the replicas' GPU, like A10G.")
    node_labels: Texts = described((), "KEY=VALUE labels that a replica's node must have.")
    replica_resources: Texts = described((), "NAME=AMOUNT custom resources that a replica takes.")
    ingress_replicas: int | None = described(
        None, "Processes that answer HTTP. Default: one for every 4 of max_replicas.", ge=1, le=256
    )
    target_tokens: int = described(
        8192, "Outstanding tokens a replica may have before another is added.", ge=1
    )
    upscale_delay: float = described(10.0, "Seconds of overload before scaling up.", ge=0)
    downscale_delay: float = described(300.0, "Seconds of slack before scaling down.", ge=0)
    prefix_routing: bool = described(True, "Prefer the replica that has a prompt's prefix.")
    max_queue: int | None = described(
        None,
        "Prompts in flight for each replica, beyond which requests get 429. "
        "Default: twice its batch, and at least 512.",
        ge=1,
    )
    stream_rate: float | None = described(
        None,
        "A replica's sends of tokens per second, over all streams. Default: 10 on a CPU, else 500.",
        gt=0,
    )
    max_resumes: int = described(
        3, "Times a request is resumed after losing its replica.", ge=0, le=10
    )
    stall_timeout: float = described(
        180.0, "Seconds with no layer finished before a replica is replaced.", gt=0
    )
    reader_timeout: float = described(
        30.0, "Seconds a client may stop reading before it is cut off.", gt=0
    )
    drain_timeout: float = described(
        300.0, "Seconds that running requests get when a replica or the server stops.", ge=0
    )

    @property
    def labels(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.node_labels)

    @property
    def resources(self) -> dict[str, float]:
        """A replica's Ray resources besides CPUs and GPUs. Ray offers each GPU type as one."""
        pairs = (pair.split("=", 1) for pair in self.replica_resources)
        gpu = {f"accelerator_type:{self.accelerator_type}": 0.001} if self.accelerator_type else {}
        return {name: float(amount) for name, amount in pairs} | gpu

    @property
    def silence_timeout(self) -> float:
        """The seconds that a replica's process may leave health checks unanswered.

        The process answers even during a slow layer, so this is usually below `stall_timeout`.
        """
        return min(max(self.stall_timeout, _SHORTEST_SILENCE), _LONGEST_SILENCE)

    def queue_limit(self, batch_size: int) -> int:
        """Return `max_queue`, or by default enough prompts to keep a batch of this size full."""
        return self.max_queue or max(2 * batch_size, _SHORTEST_QUEUE)

    def model_post_init(self, _: Any) -> None:
        for name, (form, pattern) in _PAIRS.items():
            for pair in getattr(self, name):
                if not re.fullmatch(pattern, pair):
                    raise SettingsError(f"{name}: must be {form}, not {pair!r:.80}")
        if not self.host:
            raise SettingsError("host: must not be empty; 0.0.0.0 means every interface")
        if self.max_replicas is not None and self.max_replicas < self.min_replicas:
            raise SettingsError(
                f"max_replicas: must be at least min_replicas ({self.min_replicas}), "
                f"not {self.max_replicas}"
            )
