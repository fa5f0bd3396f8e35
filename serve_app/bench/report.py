"""Reports a benchmark's findings as sentences, and as a self-contained HTML page."""

import math
from collections.abc import Sequence
from html import escape

from serve_app.bench.search import Findings
from serve_app.bench.trial import LATENCIES, broken_limit

PAGE_START = "<!doctype html><title>gptj bench</title>"
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
td, th { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #ddd }
table { border-collapse: collapse } svg { width: 23rem; font-size: 12px } polyline { fill: none }
"""
_WIDTH, _HEIGHT, _LEFT, _TOP = 290, 190, 56, 44
_COLOURS = {"p50": "#0072b2", "p95": "#d55e00"}
_MOSTLY_CACHED = 0.5


def conclusions(findings: Findings) -> list[str]:
    best = findings.best
    lines = []
    if not findings.trials:
        problem = broken_limit(findings.lone, findings.limits)
        return [
            f"No rate holds: even a lone request has its {problem}." if problem else "No trial."
        ]
    if best is None:
        lines.append("The server held none of these rates.")
    else:
        limit_met = any(trial.problem and not trial.client_problem for trial in findings.trials)
        start = "The highest rate that holds is" if limit_met else "The server holds at least"
        lines.append(
            f"{start} {best.rate:.3g} requests a second, with {best.prompt_tokens:.0f} prompt "
            f"tokens and {best.new_tokens:.0f} new ones each."
        )
    for trial in findings.trials:
        if trial.client_problem:
            lines.append(f"At {trial.rate:.3g} the client was the limit: {trial.client_problem}.")
        for error, count in list(trial.errors.items())[:1]:
            lines.append(f"At {trial.rate:.3g}, {count} failed: {error}.")
    if (cached := max(trial.cached_share for trial in findings.trials)) > _MOSTLY_CACHED:
        lines.append(f"Up to {cached:.0%} of prompt tokens came from the server's prefix cache.")
    if len(set(findings.replicas.values())) > 1:
        lines.append(
            "The number of replicas changed during the run. Pin it to get a steady figure."
        )
    if advice := findings.autoscaling():
        lines.append(
            f"To autoscale, set target_tokens={advice['target_tokens']}, and max_replicas to your "
            f"peak requests a second divided by {advice['rate_per_replica']:.3g}. That assumes "
            f"that the server had {advice['replicas_measured']} replica(s)."
        )
    return lines


def html_page(findings: Findings, rows: Sequence[Sequence[str]]) -> str:
    """Return a page with the conclusions, charts and table. `rows[0]` is the table's header."""
    header, *body = ([escape(cell) for cell in row] for row in rows)
    cells = ["<tr><th>" + "<th>".join(header), *("<tr><td>" + "<td>".join(row) for row in body)]
    parts = [
        f'{PAGE_START}<meta charset="utf-8"><style>{_STYLE}</style>',
        f"<h1>{escape(findings.model or 'The model')} at {escape(findings.url)}</h1>",
        *(f"<p>{escape(line)}</p>" for line in conclusions(findings)),
        *(_chart(findings, name) for name in LATENCIES),
        f"<table>{''.join(cells)}</table>",
    ]
    return "\n".join(parts)


def _chart(findings: Findings, name: str) -> str:
    """Return an SVG chart of one latency against the request rate.

    The latency's scale is logarithmic, since an overloaded trial would flatten all the others.
    """
    trials = sorted((one for one in findings.trials if name in one.latencies), key=lambda t: t.rate)
    if not trials:
        return ""
    limit = findings.limits.get(name)
    values = [max(one.latencies[name][p], 1e-4) for one in trials for p in _COLOURS]
    values += [limit] if limit else []
    low = math.floor(math.log10(min(values)))
    high = max(math.ceil(math.log10(max(values))), low + 1)

    def x(rate: float) -> float:
        return round(_LEFT + _WIDTH * rate / trials[-1].rate, 1)

    def y(seconds: float) -> float:
        return round(_TOP + _HEIGHT * (high - math.log10(max(seconds, 1e-4))) / (high - low), 1)

    def level(seconds: float, style: str) -> str:
        return f'<path d="M{_LEFT} {y(seconds)}h{_WIDTH}" {style}/>'

    def text(left: float, top: float, words: str, style: str = 'text-anchor="middle"') -> str:
        return f'<text x="{left}" y="{top}" {style}>{words}</text>'

    title = LATENCIES[name].capitalize()
    shapes = [text(_LEFT, 16, title, 'font-weight="bold"')]
    for power in range(low, high + 1):
        shapes.append(level(10.0**power, 'stroke="#ddd"'))
        shapes.append(
            text(_LEFT - 6, y(10.0**power) + 4, f"{10.0**power:g} s", 'text-anchor="end"')
        )
    for rate in (trials[-1].rate * quarter / 4 for quarter in range(5)):
        shapes.append(text(x(rate), _TOP + _HEIGHT + 16, f"{rate:.3g}"))
    shapes.append(text(_LEFT + _WIDTH / 2, _TOP + _HEIGHT + 34, "requests a second"))
    for place, (percentile, colour) in enumerate(_COLOURS.items()):
        points = [(x(one.rate), y(one.latencies[name][percentile])) for one in trials]
        line = " ".join(f"{left},{top}" for left, top in points)
        shapes.append(f'<polyline points="{line}" stroke="{colour}" stroke-width="2"/>')
        shapes += [
            f'<circle cx="{left}" cy="{top}" r="3" fill="{colour}"/>' for left, top in points
        ]
        shapes.append(text(_LEFT + 40 * place, 34, percentile, f'fill="{colour}"'))
    if limit:
        shapes.append(level(limit, 'stroke="#000" stroke-dasharray="4"'))
        shapes.append(text(_LEFT + 80, 34, f"dashed: the limit of {limit:g} s", ""))
    label = f'role="img" aria-label="{title} against the rate"'
    return f'<svg viewBox="0 0 370 280" {label}>{"".join(shapes)}</svg>'
