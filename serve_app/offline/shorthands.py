"""Flags that stand for others, or for a file's content. A job holds only what they come to."""

import json
from pathlib import Path
from typing import Any

from serve_app.checkpoints.adapters.places import AdapterFolder, listed_adapters
from serve_app.errors import SettingsError
from serve_app.offline.readers.text_files import MAX_ROW_CHARACTERS, open_text
from serve_app.offline.settings import JobSettings
from serve_app.protocol.constraints.forms import constraint_of
from serve_app.protocol.constraints.grammars import Grammars
from serve_app.protocol.options import Options
from serve_app.settings.engine import EngineSettings


def spelt_out(
    settings: JobSettings, options: Options, engine: EngineSettings
) -> tuple[JobSettings, Options, EngineSettings]:
    if settings.template_file:
        # An editor adds the last line break, and a model would answer on the next line.
        template = _read("template_file", settings.template_file).removesuffix("\n")
        settings = settings.but(template=template or " ", template_file=None)
    if (settings.choice or settings.regex or settings.json_schema) and constraint_of(options):
        raise SettingsError(
            "give only one of --choice, --regex, --json-schema and other constraints"
        )
    if settings.regex:
        options = options.but(structured_outputs={"regex": settings.regex})
    if settings.json_schema:
        options = options.but(structured_outputs={"json": _schema(settings.json_schema)})
    if settings.choice and "temperature" not in options.model_fields_set:
        options = options.but(temperature=0.0)
    if constraint := constraint_of(options):
        Grammars(waits=True).grammar(constraint)
    return settings.but(regex=None, json_schema=None), options, _with_folder_listed(engine)


def _with_folder_listed(engine: EngineSettings) -> EngineSettings:
    """A job's adapters must not change under it."""
    if not engine.adapters_dir:
        return engine
    (folder := AdapterFolder(engine.adapters_dir)).check()
    sources = folder.sources()
    others = (sources[name] for name in sources if name not in listed_adapters(engine))
    return engine.but(adapters=(*engine.adapters, *others), adapters_dir=None)


def _read(setting: str, name: str) -> str:
    try:
        with open_text(Path(name).expanduser()) as file:
            text = file.read(MAX_ROW_CHARACTERS)
        text.encode()
    except OSError as error:
        raise SettingsError(f"{setting}: {name} cannot be read: {error.strerror}") from None
    except UnicodeEncodeError:
        raise SettingsError(f"{setting}: {name} is not valid text; save it as UTF-8") from None
    return text


def _schema(name: str) -> Any:
    try:
        return json.loads(_read("json_schema", name))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"json_schema: {name} is not valid JSON: {error}") from None
