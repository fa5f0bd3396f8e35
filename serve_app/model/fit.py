"""Whether settings suit a model's shape."""

from serve_app.errors import SettingsError
from serve_app.model.config import ModelConfig
from serve_app.settings.engine import EngineSettings


def check_fit(config: ModelConfig, settings: EngineSettings) -> None:
    shards, stages = settings.tensor_parallel, settings.pipeline_parallel
    possible = [n for n in range(1, config.heads + 1) if config.heads % n == config.inner % n == 0]
    if shards not in possible:
        raise SettingsError(
            f"tensor_parallel: {shards} does not divide this model's {config.heads} heads and "
            f"{config.inner} MLP units; use one of {', '.join(map(str, possible))}"
        )
    if stages > config.layers:
        raise SettingsError(
            f"pipeline_parallel: {stages} is more than this model's {config.layers} layers"
        )
    if (settings.attention_window or 0) > config.context:
        raise SettingsError(
            f"attention_window: must be at most {config.context}, not {settings.attention_window}"
        )
