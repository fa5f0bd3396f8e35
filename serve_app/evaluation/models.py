"""Parses the MODEL arguments of `gptj eval` into engine settings."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from serve_app.checkpoints.adapters.places import CONFIG_FILE, listed_adapters
from serve_app.checkpoints.formats.fields import Fields
from serve_app.checkpoints.sources.folders import on_disk
from serve_app.checkpoints.sources.locating import peek
from serve_app.errors import SettingsError
from serve_app.model.machine.nvidia import use_gpu
from serve_app.protocol.options import Options
from serve_app.settings.engine import EngineSettings
from serve_app.settings.resolve import public_name, resolve

_SETTING = re.compile(r",(?=[a-z_-]+=)")


class Candidate(NamedTuple):
    """A model to measure, with the options that select its adapter or soft prompt."""

    name: str
    settings: EngineSettings
    options: Options


def candidates(specs: Sequence[str], common: Mapping[str, Any]) -> list[Candidate]:
    """Parse each spec, which is SOURCE or SOURCE,SETTING=VALUE,..., over the `common` settings.

    A SOURCE that is a LoRA adapter is measured merged into the first spec's model. If it is itself
    the first, it is merged into the base model that its config names.
    """
    found: list[Candidate] = []
    for spec in specs:
        source, *pairs = [spec] if on_disk(spec) else _SETTING.split(spec)
        own = {name.replace("-", "_"): value for name, value in (p.split("=", 1) for p in pairs)}
        given = {**common, "model": source, **own}
        if adapter_config := _adapter_config(source, given.get("revision")):
            base = (
                found[0].settings.model if found else adapter_config.get("base_model_name_or_path")
            )
            if not isinstance(base, str):
                raise SettingsError(f"{source} is an adapter: name its base model before it")
            given |= {"model": base, "lora": source}
        settings = EngineSettings(**EngineSettings.from_text(given))
        if settings.ranks > 1:
            raise SettingsError("gptj eval runs each model on one device: try quantize=int8")
        name = ",".join([public_name(source), *pairs])
        settings = resolve(settings, gpu=use_gpu(settings))
        found.append(Candidate(name, settings, _options(settings)))
    return found


def _adapter_config(source: str, revision: str | None) -> Fields | None:
    """Return the PEFT config if `source` is an adapter, or else None."""
    folder, file = peek(source, revision)
    path = None if file or folder.find("config.json") else folder.find_optional(CONFIG_FILE)
    return Fields.read(path) if path else None


def _options(settings: EngineSettings) -> Options:
    """Return the options that apply the one adapter or soft prompt that `settings` loads."""
    adapters = list(listed_adapters(settings))
    if len(adapters) > 1 or len(settings.soft_prompts) > 1 or settings.adapters_dir:
        raise SettingsError("give each adapter or soft prompt as a model of its own")
    soft_prompt = 0 if settings.soft_prompts else None
    return Options(adapter=adapters[0] if adapters else None, soft_prompt=soft_prompt)
