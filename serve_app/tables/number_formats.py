"""Renders a worksheet's number by its number format, as in `15%`, `02134` or `$1,200.00`."""

import operator
import re
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import lru_cache

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|(?i:general)|[Ee][+-]|.', re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+\.?\d*)\]")
_COMPARE = {
    "<=": operator.le,
    ">=": operator.ge,
    "<>": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_DIGITS = ("0", "#", "?")
_NOT_RENDERED = {"E+", "E-", "e+", "e-", "/", "@"}
"""Tokens of the scientific, fraction and text formats."""

Section = list[str]
"""The tokens of one section of a number format. Semicolons separate the sections, which are usually
for positive numbers, negative numbers and zero."""


def plain_number(value: float) -> str:
    """Format a number with no grouping, rounded to the 15 significant digits a spreadsheet keeps.

    Trailing zeros are dropped, and a very large or small number gets an exponent.
    """
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def shown_number(value: float, number_format: str) -> str:
    """Return the text that a cell shows, if its format adds a symbol, text or leading zeros.

    A format that only rounds, groups digits, or writes a fraction or an exponent adds no meaning,
    so the plain number is returned for it, and no digit is lost.
    """
    sections = _sections(number_format)
    if not (is_zero_padded(number_format) or "".join(map(_literal, sections[0])).strip()):
        return plain_number(value)
    section, shows_minus = _section_for(value, sections)
    if _NOT_RENDERED.intersection(section) or not section:
        return plain_number(value)
    text = _rendered(abs(value), section).strip()
    return f"-{text}" if shows_minus and text != _rendered(0, section).strip() else text


def is_zero_padded(number_format: str) -> bool:
    """Return True for a format such as `00000`, which marks a code and not a quantity."""
    whole, _ = _split_at_point(_sections(number_format)[0])
    return whole.count("0") > 1


@lru_cache
def _sections(number_format: str) -> list[Section]:
    """Return the format's sections for numbers. A fourth section is for text."""
    sections: list[Section] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections[:3]


def _section_for(value: float, sections: list[Section]) -> tuple[Section, bool]:
    """Return the section that applies to `value`, and whether a minus sign goes in front."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, own)), None) for own in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARE[condition[1]](value, float(condition[2])):
                return section, value < 0
        return [], False
    # With no conditions, the sections are for positive numbers, negative numbers and zero.
    index = 1 if value < 0 else 2 if value == 0 else 0
    return (sections[index], False) if index < len(sections) else (sections[0], value < 0)


def _split_at_point(section: Section) -> tuple[Section, Section]:
    point = section.index(".") if "." in section else len(section)
    return section[:point], section[point:]


def _literal(token: str) -> str:
    """Return the fixed text that a token shows. Digits, colours and padding show none."""
    if token[0] in '"\\':
        return token[1:].removesuffix('"') if token[0] == '"' else token[1:]
    if token.startswith("[$"):  # A currency and its locale, as in [$€-407].
        return token[2:-1].partition("-")[0]
    return "" if token[0] in "0#?.,[_*" or token.lower() == "general" else token


def _rendered(value: float, section: Section) -> str:
    whole, fraction = _split_at_point(section)
    before, after = ("".join(t for t in own if t in (*_DIGITS, ",")) for own in (whole, fraction))
    # A comma between digits groups them. A comma after them divides by a thousand.
    thousands = sum(len(own) - len(own.rstrip(",")) for own in (before, after))
    is_grouped = "," in before.strip(",")
    before, after = before.replace(",", ""), after.replace(",", "")
    number = Decimal(plain_number(value)).scaleb(2 * section.count("%") - 3 * thousands)
    with localcontext(rounding=ROUND_HALF_UP):
        digits, _, decimals = f"{number:.{len(after)}f}".partition(".")
    digits = digits.lstrip("0").zfill(len(before.lstrip("#?")))
    decimals = decimals.rstrip("0").ljust(len(after.rstrip("#?")), "0")
    # The first placeholder takes all the digits for which the others have no room.
    split = len(digits) if is_grouped else max(len(digits) - len(before) + 1, 0)
    first = re.sub(r"\B(?=(\d{3})+$)", ",", digits) if is_grouped else digits[:split]
    blanks = [""] * (len(before) - 1 - len(digits[split:]))
    fills = iter([first, *blanks, *digits[split:], *decimals] if before else decimals)
    texts = {".": "." if before else f"{digits}.", "general": plain_number(value)}
    return "".join(
        next(fills, "") if token in _DIGITS else texts.get(token.lower(), _literal(token))
        for token in section
    )
