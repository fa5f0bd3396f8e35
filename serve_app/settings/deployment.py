"""Settings of the Ray Serve deployment: where it listens, how it scales and how it recovers."""

from typing import Any

from pydantic import Field

from serve_app.errors import SettingsError
from serve_app.settings.declared import Declared


class DeploymentSettings(Declared):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=1, le=65535, description="The port to listen on.")
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="Prometheus port of a local Ray. Default: any free one."
    )
    min_replicas: int = Field(1, ge=0, description="Fewest replicas; 0 lets an idle service sleep.")
    max_replicas: int | None = Field(
        None, ge=1, description="Most replicas. Default: one a GPU, or one a node on CPUs."
    )
    cpus_per_replica: float | None = Field(
        None,
        ge=0.01,
        description="Cores for each replica. Default: 1 beside a GPU, else an equal share.",
    )
    target_tokens: int = Field(
        8192, ge=1, description="Outstanding tokens a replica may have before another is added."
    )
    upscale_delay: float = Field(10.0, ge=0, description="Seconds of overload before scaling up.")
    downscale_delay: float = Field(300.0, ge=0, description="Seconds of slack before scaling down.")
    prefix_routing: bool = Field(True, description="Prefer the replica that has a prompt's prefix.")
    max_queue: int = Field(
        512, ge=1, description="Prompts in flight for each replica, beyond which requests get 429."
    )
    stream_rate: float | None = Field(
        None,
        gt=0,
        description="Times a second a replica sends tokens, over all streams. "
        "Default: 10 on a CPU, else 500.",
    )
    max_resumes: int = Field(
        3, ge=0, le=10, description="Times a request is resumed after losing its replica."
    )
    stall_timeout: float = Field(
        180.0, gt=0, description="Seconds one step may take before its replica is replaced."
    )
    reader_timeout: float = Field(
        30.0, gt=0, description="Seconds a client may stop reading before it is cut off."
    )
    drain_timeout: float = Field(
        300.0,
        ge=0,
        description="Seconds that running requests get when a replica or the server stops.",
    )

    def model_post_init(self, _: Any) -> None:
        if not self.host:
            raise SettingsError("host: must not be empty; 0.0.0.0 means every interface")
        if self.max_replicas is not None and self.max_replicas < self.min_replicas:
            raise SettingsError(
                f"max_replicas: must be at least min_replicas ({self.min_replicas}), "
                f"not {self.max_replicas}"
            )
