"""Builds a `Job` from flags, which override a params file, which overrides GPTJ_* variables."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from serve_app.checkpoints.adapters.places import AdapterFolder, listed_adapters
from serve_app.errors import RequestError, SettingsError
from serve_app.offline.settings import NOT_JOB_OPTIONS, JobSettings, flag
from serve_app.protocol.constraints.forms import constraint_of
from serve_app.protocol.constraints.grammars import Grammars
from serve_app.protocol.internals import LensOptions, StatesOptions
from serve_app.protocol.label_scoring import MAX_LABELS
from serve_app.protocol.options import (
    CONSTRAINT_OPTIONS,
    READING_OPTIONS,
    SAMPLING_OPTIONS,
    Options,
)
from serve_app.settings.engine import EngineSettings
from serve_app.settings.load import load_group
from serve_app.settings.resolve import public_name
from serve_app.tables.rows import field_name
from serve_app.tables.text_files import open_text, read_setting_file

logger = logging.getLogger(__name__)

PARAMS_VERSION = 1

_JOB = set(JobSettings.model_fields)
_ENGINE = set(EngineSettings.model_fields)
_OPTIONS = set(Options.model_fields) - _ENGINE - set(NOT_JOB_OPTIONS)
_THIS_RUN_ONLY = ("overwrite", "validate_only", "show_rows")


@dataclass(frozen=True)
class Job:
    """A batch job's own settings, its default request options and its engine's settings."""

    settings: JobSettings
    options: Options
    """The defaults, which a row's own options override."""
    engine: EngineSettings

    def __post_init__(self) -> None:
        _ = self.states_to_read  # It is checked before any row is read.
        if self.settings.task != "generate":
            for name, option in Options.model_fields.items():
                changed = getattr(self.options, name) != option.default
                if changed and name not in (*READING_OPTIONS, "seed"):
                    raise SettingsError(f"{name}: does not apply to {flag(self.settings.task)}")

    @cached_property
    def states_to_read(self) -> StatesOptions | LensOptions | None:
        """The checked --layers, --positions and --top of a job that reads hidden states."""
        settings = self.settings
        if not settings.reads_states:
            return None
        positions = _listed(settings.positions)
        is_named = positions in (["last"], ["all"], ["mean"])
        given = {
            "layers": _listed(settings.layers) or None,
            "positions": positions[0] if is_named else positions or None,
        }
        if settings.lens:
            return LensOptions.of(given | {"top": settings.top})
        return StatesOptions.of(given)

    @property
    def public_model(self) -> str | None:
        """The model's source without a URL's password or signature.

        Such secrets must not be saved, and they may be renewed between runs of one job.
        """
        return self.engine.model and public_name(self.engine.model)

    @property
    def given_options(self) -> dict[str, Any]:
        """The options that the user gave. A checkpoint or a constraint may fill in the others."""
        return {
            name: value for name, value in self.options if name in self.options.model_fields_set
        }

    def params(self) -> str:
        """Return the text of a params file that repeats this job."""
        # If these were saved at their defaults, they would override the checkpoint's on reloading.
        left_out = {"max_tokens", *SAMPLING_OPTIONS} - self.given_options.keys()
        options = {name: value for name, value in self.options if name in _OPTIONS - left_out}
        first = {"version": PARAMS_VERSION, "input": None, "output": None}
        values: dict[str, Any] = first | dict(self.settings) | options | dict(self.engine)
        values["model"] = self.public_model
        kept = {name: value for name, value in values.items() if name not in _THIS_RUN_ONLY}
        return yaml.safe_dump(kept, sort_keys=False)


def _listed(flags: tuple[str, ...]) -> list[int | str]:
    """Split the values of a repeatable flag at commas, and parse the whole numbers among them."""
    words = [word.strip() for value in flags for word in value.split(",")]
    return [int(word) if re.fullmatch(r"-?[0-9]{1,9}", word) else word for word in words]


def load_job(flags: Mapping[str, Any], params: str | None = None) -> Job:
    given = _read_params(Path(params).expanduser()) if params else {}
    if flags.keys() & {"input", "text"}:
        given = {name: value for name, value in given.items() if name not in ("input", "text")}
    given |= flags

    def among(names: set[str], values: Mapping[str, Any] = given) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name in names}

    settings = JobSettings.from_flags(among(_JOB, flags), among(_JOB))
    options = Options.of(Options.from_text(among(_OPTIONS)))
    engine = load_group(EngineSettings, among(_ENGINE))
    job = Job(*_expanded(settings, options, engine))
    if engine.adapters_dir:
        for problem in AdapterFolder(engine.adapters_dir).problems().values():
            logger.warning("In adapters_dir, %s", problem)
    return job


class _ParamsLoader(yaml.SafeLoader):
    """A YAML loader that leaves scalars as text, so that `text: 007` does not become 7.

    Each option then parses the text by its own type.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        """Load constraints and interventions with YAML's usual types, since they hold numbers."""
        document = super().construct_document(node)
        if not isinstance(node, yaml.MappingNode):
            return document
        for key, value in node.value:
            if field_name(str(key.value)) in (*CONSTRAINT_OPTIONS, "interventions"):
                document[key.value] = yaml.safe_load(yaml.serialize(value, Dumper=_ParamsDumper))
        return document

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := field_name(str(key.value))) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{name} is given twice", key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


class _ParamsDumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _ParamsLoader.yaml_implicit_resolvers


def _read_params(path: Path) -> dict[str, Any]:
    try:
        with open_text(path) as file:
            written = yaml.load(file, _ParamsLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingsError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise SettingsError(f"{path} is not UTF-8 text, or has control characters") from None
    if not isinstance(written, dict):
        raise SettingsError(f"{path} must hold one `option: value` a line")
    values = {field_name(str(name)): value for name, value in written.items()}
    if (version := str(values.pop("version", PARAMS_VERSION))) != str(PARAMS_VERSION):
        raise SettingsError(f"{path} has version {version}; this release reads {PARAMS_VERSION}")
    try:
        Options.refuse_unknown(values, _JOB | _OPTIONS | _ENGINE)
    except RequestError as error:
        raise SettingsError(f"{path}: {error.field!r} {error.problem}") from None
    return {name: value for name, value in values.items() if value is not None}


def _expanded(
    settings: JobSettings, options: Options, engine: EngineSettings
) -> tuple[JobSettings, Options, EngineSettings]:
    """Return a job's settings, options and engine settings with their shorthands resolved.

    --choice is checked, --regex and --json-schema become request options, and `adapters_dir` is
    replaced by the adapters that it holds now.
    """
    labels = {label.strip() for label in settings.choice if label.strip()}
    if settings.choice and not 2 <= len(labels) == len(settings.choice) <= MAX_LABELS:
        raise SettingsError(f"choice: give 2 to {MAX_LABELS} different labels, none of them blank")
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
        Grammars().compile(constraint)
    return settings.but(regex=None, json_schema=None), options, _with_folder_listed(engine)


def _with_folder_listed(engine: EngineSettings) -> EngineSettings:
    """Replace `adapters_dir` by the adapters now in it, so that a job's adapters are fixed."""
    if not engine.adapters_dir:
        return engine
    (folder := AdapterFolder(engine.adapters_dir)).check()
    sources = folder.sources()
    others = (sources[name] for name in sources if name not in listed_adapters(engine))
    return engine.but(adapters=(*engine.adapters, *others), adapters_dir=None)


def _schema(name: str) -> Any:
    try:
        return json.loads(read_setting_file("json_schema", name))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"json_schema: {name} is not valid JSON: {error}") from None
