"""llguidance's limit on the work for one mask, and plain explanations of its errors."""

LEXER_FUEL = 10_000_000
r"""The lexer work that llguidance may do for one mask.

With its default of 200,000, `(\w{1,20}\s?){1,50}` fails after two tokens.
"""


def explained(fault: str) -> str:
    """Reword an llguidance error as advice, or return its message if it is of no known kind.

    The result has no subject, since the error message puts the option's name before it.
    """
    fault = fault.partition("<non-verbose")[0].strip()
    if "NoExtension" in fault:
        return "no text matches it"
    if fault.startswith(("lexer error: too many", "lexer precomputation")):
        return (
            "has a pattern that can match one text in too many ways; do not put one counted repeat "
            r"directly inside another: write \w{1,99}(\s\w{1,99}){0,99}, not (\w{1,99}\s?){1,100}"
        )
    if "ff_tokens" in fault:
        return "forces a text that never ends; give each recursive part a way to stop"
    if "Too many items" in fault or "row has too many items" in fault:
        return (
            "can match one text in too many ways; make its rules unambiguous, and use terminals or "
            "regular expressions for runs of characters"
        )
    return fault
