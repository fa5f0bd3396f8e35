"""Runs a closed-loop load through `AsyncClient`, in a process that can join the server's Ray."""

import asyncio
import json
import subprocess
import sys

from benchmarks.harness.closed_loop import Load, Tally, run_through
from benchmarks.harness.contenders import ROOT, Contender


def run_with_client(server: Contender, load: Load, seconds: float, *, by_handle: bool) -> Tally:
    """Warm up for a second, and then time a load through the server's URL or its Serve handle."""
    raylet = next(process for process in server.processes() if process.name() == "raylet")
    flags = dict(word.partition("=")[::2] for word in raylet.cmdline())
    # The raylet's environment has the private Ray's folders and its authentication.
    env = raylet.environ() | {"RAY_ADDRESS": flags["--gcs-address"]}
    given = json.dumps([None if by_handle else server.url, load, seconds])
    printed = subprocess.check_output([sys.executable, "-m", __name__, given], env=env, cwd=ROOT)
    return Tally(*json.loads(printed.splitlines()[-1]))


async def _measure(server, load: Load, seconds: float) -> Tally:
    from serve_app import AsyncClient

    async with AsyncClient(server) as client:
        await run_through(client, load, 1)
        return await run_through(client, load, seconds)


def main() -> None:
    server, load, seconds = json.loads(sys.argv[1])
    if server is None:
        import ray
        from ray import serve

        ray.init(log_to_driver=False, logging_level="ERROR")
        server = serve.get_app_handle("default")
    print(json.dumps(asyncio.run(_measure(server, Load(*load), seconds))))


if __name__ == "__main__":
    main()
