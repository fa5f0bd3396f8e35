"""Time the start, from the command to the first answer, against an empty Serve application.

python -m benchmarks.start --model gptj-160m [--rounds 3]
"""

import argparse
import statistics
import time
from contextlib import suppress

import requests

from benchmarks.harness.server import PATIENCE, running_server, wait_for

EMPTY = {"application": "benchmarks.harness.empty_app:app"}


def seconds_to_answer(**how) -> float:
    with running_server(wait=False, **how) as server:

        def answers() -> bool:
            if server.process.poll() is not None:
                raise SystemExit(server.log())
            with suppress(requests.RequestException):
                body = {"prompt": "Once upon a time", "max_tokens": 1}
                return requests.post(f"{server.url}/v1/completions", json=body, timeout=PATIENCE).ok
            return False

        wait_for(answers, "the first answer", PATIENCE, pause=0.1)
        return time.monotonic() - server.launched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    ratios = []
    # The first round fills the page cache and compiles the kernels, and is not counted.
    for number in range(args.rounds + 1):
        ours, empty = seconds_to_answer(model=args.model), seconds_to_answer(**EMPTY)
        print(f"round {number}: ours {ours:.1f} s, empty {empty:.1f} s, {ours / empty:.2f}")
        ratios += [ours / empty] * bool(number)
    print(f"median ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
