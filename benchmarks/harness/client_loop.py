"""Runs a closed-loop load through `AsyncClient`, in a process that can join the server's Ray."""

import asyncio
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Callable

from benchmarks.harness.closed_loop import Load, Tally, run_through
from benchmarks.harness.contenders import ROOT, Contender


def run_with_client(
    server: Contender, load: Load, seconds: float, used: Callable[[], Counter], *, by_handle: bool
) -> tuple[Tally, Counter]:
    """Warm up for a second, and then time a load through the server's URL or its Serve handle.

    Return the load's tally, and how much the result of `used` grew while it was timed.
    """
    raylet = next(process for process in server.processes() if process.name() == "raylet")
    flags = dict(word.partition("=")[::2] for word in raylet.cmdline())
    # The raylet's environment has the private Ray's folders and its authentication.
    env = raylet.environ() | {"RAY_ADDRESS": flags["--gcs-address"]}
    given = json.dumps([None if by_handle else server.url, load, seconds])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", __name__, given]
    with subprocess.Popen(command, env=env, cwd=ROOT, **pipes) as child:
        tallies = (Tally(*json.loads(line)) for line in child.stdout if line.startswith("["))
        next(tallies)
        before = used()
        print(file=child.stdin, flush=True)
        return next(tallies), used() - before


async def _measure(server, load: Load, seconds: float) -> None:
    """Print the warm-up's tally and then the load's, and wait for the parent after each."""
    from serve_app import AsyncClient

    async with AsyncClient(server) as client:
        for length in (1, seconds):
            print(json.dumps(await run_through(client, load, length)), flush=True)
            await asyncio.to_thread(sys.stdin.readline)


def main() -> None:
    server, load, seconds = json.loads(sys.argv[1])
    if server is None:
        import ray
        from ray import serve

        ray.init(log_to_driver=False, logging_level="ERROR")
        server = serve.get_app_handle("default")
    asyncio.run(_measure(server, Load(*load), seconds))


if __name__ == "__main__":
    main()
