"""`gptj bench`, which measures a running server's capacity."""

import asyncio
import json
import math
import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serve_app.cli.flags import with_flags
from serve_app.cli.status import AsJson, Url
from serve_app.cli.tables import duration, printable, table
from serve_app.errors import SettingsError, say
from serve_app.settings.api import DEFAULT_URL, ApiSettings, check_url
from serve_app.tables.settings import INPUT_HELP, ReadingSettings

if TYPE_CHECKING:
    from serve_app.bench.search import Findings

_USUAL_TOKENS = 128
_LEAST = 1e-3


def _limit(what: str) -> Any:
    """Return the option that limits one latency."""
    return typer.Option(min=_LEAST, metavar="SECONDS", help=f"The highest p95 allowed for {what}.")


@with_flags(ReadingSettings, skip=("option_column",))
def bench(
    source: Annotated[str | None, typer.Argument(metavar="[PROMPTS]", help=INPUT_HELP)] = None,
    url: Url = DEFAULT_URL,
    model: Annotated[
        str | None, typer.Option(help="The model to ask for. By default, the server's first.")
    ] = None,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=2**20,
            help="The length of the random prompts that are sent if there is no PROMPTS file.",
            show_default="128",
        ),
    ] = None,
    max_tokens: Annotated[
        int,
        typer.Option(
            min=1, help="New tokens for each request. With PROMPTS, replies may end sooner."
        ),
    ] = _USUAL_TOKENS,
    first_token: Annotated[float | None, _limit("the time to the first token")] = None,
    per_token: Annotated[float | None, _limit("a request's mean time between tokens")] = None,
    whole: Annotated[float | None, _limit("the time of a whole request")] = None,
    rate: Annotated[
        list[float] | None,
        typer.Option(
            min=_LEAST, help="Try this many requests a second instead of searching. Repeatable."
        ),
    ] = None,
    max_rate: Annotated[
        float, typer.Option(min=_LEAST, help="The highest rate that the search tries.")
    ] = 10_000,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=3600, help="The least duration of each trial.")
    ] = 30,
    repeat_prompts: Annotated[
        bool,
        typer.Option("--repeat-prompts", help="Repeat prompts, so that the prefix cache can help."),
    ] = False,
    html: Annotated[
        Path | None,
        typer.Option(help="The file to write the charts to.", show_default="bench-TIME.html"),
    ] = None,
    as_json: AsJson = False,
    **reading: Any,
) -> None:
    """Find how many requests a second a server can take. Any server with OpenAI's API will do."""
    from serve_app.bench.search import Findings, Plan, measure

    check_url(url)
    given = {"first_token": first_token, "per_token": per_token, "whole": whole}
    limits = {name: limit for name, limit in given.items() if limit is not None}
    if not all(map(math.isfinite, [*limits.values(), *(rate or ()), max_rate, seconds])):
        raise SettingsError("rates, limits and --seconds must be finite numbers")
    page = html or Path(time.strftime("bench-%Y%m%d-%H%M%S.html"))
    _check_page(page)
    bodies = _bodies(source, reading, prompt_tokens, repeat_prompts)
    fields: dict[str, Any] = {"max_tokens": max_tokens}
    fields |= {"model": model} if model else {}
    fields |= {} if source else {"ignore_eos": True}
    key = ApiSettings(api_key=os.environ.get("GPTJ_API_KEY") or None).api_key
    findings = Findings()
    try:
        plan = Plan(url, key, fields, limits, rate or (), max_rate, seconds)
        asyncio.run(measure(plan, bodies, findings))
    finally:
        if findings.lone:  # Report what was measured, even after Ctrl-C.
            _report(findings, page, as_json)


def _bodies(
    source: str | None, reading: dict[str, Any], tokens: int | None, repeat: bool
) -> Iterator[dict[str, Any]]:
    from serve_app.bench import prompts

    if source is None:
        if reading:
            raise SettingsError(f"--{next(iter(reading)).replace('_', '-')} needs a PROMPTS file")
        return prompts.of_length(tokens or _USUAL_TOKENS, repeat=repeat)
    if tokens:
        raise SettingsError("give either a PROMPTS file or --prompt-tokens")
    return prompts.from_file(source, ReadingSettings.from_flags(reading), say, repeat=repeat)


def _check_page(page: Path) -> None:
    """Raise if the HTML report cannot be written, or would overwrite some other file."""
    from serve_app.bench.report import PAGE_START

    if not (page.parent.is_dir() and os.access(page.parent, os.W_OK)):
        raise SettingsError(f"--html: {page} cannot be written")
    if page.exists() and not (page.is_file() and page.read_bytes().startswith(PAGE_START.encode())):
        raise SettingsError(f"--html: {page} exists, and is not an earlier page of gptj bench")


def _report(findings: "Findings", page: Path, as_json: bool) -> None:
    from serve_app.bench.report import conclusions, html_page
    from serve_app.bench.trial import LATENCIES

    def spreads(latencies: dict[str, dict[str, float]]) -> list[str]:
        own = (latencies.get(name) for name in LATENCIES)
        return [f"{duration(one['p50'])} / {duration(one['p95'])}" if one else "" for one in own]

    names = [f"{name.capitalize()}, p50 / p95" for name in LATENCIES.values()]
    rows = [["Requests/s", "Sent", "New tokens/s", *names, "Holds"]]
    rows.append(["one at a time", "", "", *spreads(findings.lone), ""])
    for trial in sorted(findings.trials, key=lambda one: one.rate):
        rates = [f"{trial.rate:.3g}", str(trial.requests), f"{trial.new_tokens_per_second:.0f}"]
        verdict = f"no: {trial.problem}" if trial.problem else "yes"
        rows.append([*rates, *spreads(trial.latencies), verdict])
    if as_json:
        figures = {name: value for name, value in asdict(findings).items() if name != "replicas"}
        best = findings.best and findings.best.rate
        print(json.dumps(figures | {"highest_rate": best, "autoscaling": findings.autoscaling()}))
    else:
        print(table(rows), "", *map(printable, conclusions(findings)), sep="\n")
    if findings.trials:
        page.write_text(html_page(findings, rows), "utf-8", "backslashreplace")
        say(f"The charts are in {page}.")
