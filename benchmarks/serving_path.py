"""Measure the cost of HTTP, Ray and the engine's host work, on a nearly free model. Needs Linux.

python -m benchmarks.serving_path [--vllm VENV] [--against COMMIT ...] [--ingresses 2] [--clients]
"""

import argparse
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks.free_model import write_free_model
from benchmarks.harness import contenders
from benchmarks.harness.client_loop import run_with_client
from benchmarks.harness.closed_loop import Load, Tally, run_closed_loop
from benchmarks.peers import spread
from benchmarks.workloads import print_table

LOADS = {
    "lone": Load(1, 16, 1),
    "short": Load(64, 16, 1),
    "whole": Load(64, 128, 128),
    "streamed": Load(64, 128, 128, stream=True),
}
SETTINGS = {"speculate": 0, "stream_rate": 500, "cpus_per_replica": 1}
"""The settings that make a CPU replica behave like the host side of a GPU replica."""
CLIENTS = {"AsyncClient(url)": False, "AsyncClient(handle)": True}
"""The other ways to call our server, and whether each goes through a handle."""
ROLES = (":Ingress", ":Replica", "haproxy", "ProxyActor", "api_server", "EngineCore", "Worker")


def cpu_seconds(server: contenders.Contender) -> Counter:
    """Return the CPU time that the server's processes and its client have used, by role."""
    used, seen = Counter(client=time.process_time()), Counter()
    for process in sorted(server.processes(), key=lambda process: process.pid):
        with suppress(psutil.Error):
            title = " ".join(process.cmdline())
            role = next((role.strip(":") for role in ROLES if role in title[:120]), "the rest")
            role = "client" if run_with_client.__module__ in title else role
            seen[role] += role != "the rest"
            used[role + (f" {seen[role]}" if seen[role] > 1 else "")] += sum(
                process.cpu_times()[:2]
            )
    return used


def measure(
    server: contenders.Contender, load: Load, seconds: float, who: str = "ours"
) -> tuple[Tally, Counter]:
    """Return a load's tally, and each process's CPU time."""
    with server.awake():
        if who in CLIENTS:
            used = partial(cpu_seconds, server)
            return run_with_client(server, load, seconds, used, by_handle=CLIENTS[who])
        run_closed_loop(server.url, load, min(seconds, 1))
        before = cpu_seconds(server)
        tally = run_closed_loop(server.url, load, seconds)
        return tally, cpu_seconds(server) - before


def report(results: dict[str, dict[str, list[tuple[Tally, Counter]]]]) -> None:
    rates, costs = [], []
    for name, servers in results.items():
        speeds = {who: [t.tokens / t.seconds for t, _ in rounds] for who, rounds in servers.items()}
        row = {"Load": name} | {
            f"{who}, tokens/s": round(median(own)) for who, own in speeds.items()
        }
        for peer in list(speeds)[1:]:
            ratios = [a / b for a, b in zip(speeds["ours"], speeds[peer], strict=True)]
            row[f"Against {peer} (range)"] = spread(ratios)
        rates.append(row)
        for who, rounds in servers.items():
            for role in rounds[0][1]:
                each = median(1000 * used[role] / tally.requests for tally, used in rounds)
                figures = {
                    "CPU ms a request": f"{each:.2f}",
                    "µs a token": round(1000 * each / LOADS[name].new),
                }
                costs.append({"Load": name, "Server": who, "Process": role} | figures)
    print_table(rates)
    print_table(costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vllm", type=Path, help="a virtual environment with vLLM's CPU build")
    parser.add_argument("--against", nargs="+", default=[], help="other commits of this server")
    parser.add_argument("--clients", action="store_true", help="also call through AsyncClient")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--ingresses", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    results = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        model = stack.enter_context(tempfile.TemporaryDirectory())
        write_free_model(Path(model))
        ours = contenders.ours(model, **SETTINGS, ingress_replicas=args.ingresses)
        servers = {"ours": stack.enter_context(ours)}
        measure(servers["ours"], LOADS["streamed"], 1)
        if args.clients:
            servers |= dict.fromkeys(CLIENTS, servers["ours"])
        for commit in args.against:
            peer = contenders.ours_at(commit, model, **SETTINGS, ingress_replicas=args.ingresses)
            servers[commit] = stack.enter_context(peer)
            measure(servers[commit], LOADS["streamed"], 1)
        if args.vllm:
            peer = contenders.vllm(model, args.vllm, "float32", 1, host_bound=True)
            servers["vLLM"] = stack.enter_context(peer)
            measure(servers["vLLM"], LOADS["streamed"], 1)
        for number in range(args.rounds):
            for name in args.loads:
                for who in reversed(servers) if number % 2 else servers:
                    tally, _ = result = measure(servers[who], LOADS[name], args.seconds, who)
                    results[name][who].append(result)
                    print(f"{name}, {who}: {tally.tokens / tally.seconds:.0f}", file=sys.stderr)
    report(results)


if __name__ == "__main__":
    main()
