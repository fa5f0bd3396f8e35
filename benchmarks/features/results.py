"""The measured results, and their table."""

import sys
from statistics import median
from typing import NamedTuple

from benchmarks.workloads import print_table

LEAST_AGREEMENT = 0.75
"""Below this, two sides did different work. Rounding alone turns a greedy text now and then."""


class Result(NamedTuple):
    feature: str
    size: str
    interface: str
    our_seconds: float
    their_seconds: float
    batch_size: int
    agreement: float
    """The share of our answers that equal the peer's."""

    @property
    def ratio(self) -> float:
        return self.their_seconds / self.our_seconds


def announce(result: Result) -> Result:
    """Show a result on standard error as soon as it is known, and return it."""
    print(*_cells(result).values(), sep="\t", file=sys.stderr, flush=True)
    return result


def report(results: list[Result]) -> None:
    """Print the results worst first. Exit with an error if two sides' answers differed."""
    print_table(map(_cells, sorted(results, key=lambda result: result.ratio)))
    ratios = [result.ratio for result in results]
    print(f"The median of {len(ratios)} ratios is {median(ratios):.2f}.")
    if differing := {one.feature for one in results if one.agreement < LEAST_AGREEMENT}:
        sys.exit(f"The two sides gave different answers for {', '.join(sorted(differing))}.")


def _cells(result: Result) -> dict[str, object]:
    return {
        "Feature": result.feature,
        "Input": result.size,
        "Through": result.interface,
        "Ratio": f"{result.ratio:.2f}",
        "Seconds": f"{result.our_seconds:.3f}",
        "The peer's": f"{result.their_seconds:.3f}",
        "Its batch": result.batch_size,
        "Same answers": f"{result.agreement:.0%}",
    }
