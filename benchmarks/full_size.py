"""Convert and serve a random checkpoint of GPT-J-6B's exact shape, beside transformers.

    python -m benchmarks.full_size [write convert serve int4 transformers] [--folder F] [--small]

Needs Linux, 24 GB of memory and 40 GB of disk in /var/tmp. Only --folder keeps the files.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from multiprocessing import get_context
from pathlib import Path

import psutil
import requests

from benchmarks.harness.server import PATIENCE, running_server, wait_for

WORKLOADS = {"single": (1, 32, 32), "batch": (16, 32, 32), "full": (1, 2032, 16)}
"""Maps a workload's name to its (requests, prompt tokens, new tokens)."""

STEPS = ("write", "convert", "serve", "int4", "transformers")


def prompts(name: str) -> list[list[int]]:
    count, length, _ = WORKLOADS[name]
    draw = random.Random(name)
    return [draw.choices(range(50256), k=length) for _ in range(count)]


def report(what: str, figures: str) -> None:
    print(f"{what:<32}{figures}", flush=True)


def run_workloads(who: str, generate, names: list[str]) -> None:
    """Time each named workload. `generate(prompts, new_tokens)` returns the tokens generated."""
    for name in names:
        count, _, new = WORKLOADS[name]
        started = time.monotonic()
        made = generate(prompts(name), new)
        seconds = time.monotonic() - started
        if made != count * new:
            raise SystemExit(f"{who} made {made} tokens for {name}, not {count * new}")
        report(f"{who}: {name}", f"{seconds:.1f} s, {made / seconds:.2f} tokens/s")


def forget(folder: Path) -> None:
    """Drop files from the page cache, so that each start reads them from the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def private_memory(find_pids):
    """Yield {pid: [GB, ...]}, which fills with samples of anonymous resident memory every 20 ms."""
    samples, done = defaultdict(list), threading.Event()

    def sample():
        pids = []
        while not done.wait(0.02):
            if not pids and not (pids := find_pids()):
                done.wait(1)
            for pid in pids:
                with suppress(psutil.Error):
                    memory = psutil.Process(pid).memory_info()
                    samples[pid].append((memory.rss - memory.shared) / 1e9)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()


def write(config, folder: Path) -> None:
    from benchmarks.full_size_files import write_bin, write_mesh

    write_bin(config, folder / "bin")
    write_mesh(config, folder / "mesh")


def convert(config, folder: Path) -> None:
    from benchmarks.full_size_files import check_converted

    for source in (folder / "bin", folder / "mesh"):
        command = [Path(sys.executable).with_name("gptj"), "convert", source, folder / "out"]
        if (source / "training.json").exists():
            command += ["--config", source / "training.json"]
        forget(source)
        started = time.monotonic()
        with subprocess.Popen(command) as process, private_memory(lambda: [process.pid]) as used:
            if process.wait():
                raise SystemExit("the conversion failed")
        seconds, peak = time.monotonic() - started, max(used[process.pid])
        check_converted(config, folder / "out")
        shutil.rmtree(folder / "out")
        report(f"convert: {source.name}", f"{seconds:.0f} s, {peak:.2f} GB private, bit for bit")


def generate_on(server, batch: list[list[int]], new: int) -> int:
    def complete(prompt):
        body = {"prompt": prompt, "max_tokens": new, "temperature": 0, "ignore_eos": True}
        reply = requests.post(f"{server.url}/v1/completions", json=body, timeout=PATIENCE)
        if not reply.ok:
            raise SystemExit(f"{reply.text}\n{server.log()}")
        return reply.json()["usage"]["completion_tokens"]

    with ThreadPoolExecutor(len(batch)) as pool:
        return sum(pool.map(complete, batch))


@contextmanager
def total_memory(server):
    """Yield a list that fills with samples of the server's GB, counting shared pages once."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(2):
            with suppress(psutil.Error):
                samples.append(sum(p.memory_full_info().pss for p in server.processes()) / 1e9)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(sample)
        try:
            yield samples
        finally:
            done.set()


def int4(folder: Path, workloads: list[str]) -> None:
    """Serve in int4, from an already converted folder and then from the `.bin`."""
    from benchmarks.full_size_files import write_int4

    small = {"quantize": "int4", "kv_dtype": "int8", "kv_cache_tokens": 2048, "speculate": 0}
    write_int4(folder / "bin", folder / "int4")
    for source, asked in (("int4", workloads), ("bin", [])):
        forget(folder / source)
        name = f"int4 from {source}"
        with (
            running_server(model=folder / source, wait=False, **small) as server,
            total_memory(server) as used,
        ):
            server.wait_until_ready()
            report(f"{name}: cold start", f"{server.start_seconds:.0f} s, {max(used):.2f} GB")
            used.clear()
            run_workloads(name, partial(generate_on, server), asked)
            if used:
                report(f"{name}: serving", f"at most {max(used):.2f} GB")


def serve(folder: Path, workloads: list[str]) -> None:
    forget(folder / "bin")
    # Random weights repeat themselves, which would flatter speculation.
    with running_server(model=folder / "bin", speculate=0) as server:
        report("serve: cold start", f"{server.start_seconds:.0f} s")
        run_workloads("serve", partial(generate_on, server), workloads)
        report("serve: free memory", f"{psutil.virtual_memory().available / 1e9:.1f} GB")
        restart(server)
        print(server.log(), file=sys.stderr)


def restart(server) -> None:
    [old] = server.replicas()
    started = time.monotonic()
    old.kill()
    with private_memory(lambda: [p.pid for p in server.replicas() if p.pid != old.pid]) as used:
        wait_for(lambda: server.log().count("Replica ready") > 1, "a new replica", PATIENCE)
        generate_on(server, [[1]], 1)
    report("serve: replica restart", f"{time.monotonic() - started:.0f} s to the next answer")
    [backwards] = (samples[::-1] for samples in used.values())
    passing = max(
        now - kept for now, kept in zip(backwards, accumulate(backwards, min), strict=True)
    )
    report(
        "serve: loading a replica",
        f"keeps {backwards[0]:.2f} GB private, and held at most {passing:.2f} GB beyond that",
    )


def transformers(folder: Path, workloads: list[str]) -> None:
    forget(folder / "bin")
    started = time.monotonic()
    import torch
    from transformers import GPTJForCausalLM

    model = GPTJForCausalLM.from_pretrained(folder / "bin", dtype=torch.bfloat16)

    def generate(batch, new):
        ids = torch.tensor(batch)
        lengths = {"min_new_tokens": new, "max_new_tokens": new}
        made = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths)
        return made.numel() - ids.numel()

    generate([[1]], 1)  # Warm up, as a replica does before it is ready.
    report("transformers: cold start", f"{time.monotonic() - started:.0f} s")
    run_workloads("transformers", generate, workloads)


def run_step(step: str, folder: Path, small: bool, workloads: list[str]) -> None:
    if step in ("write", "convert"):
        from serve_app.model.config import GPTJ_6B

        shrunk = replace(GPTJ_6B, layers=2, width=256, inner=1024, heads=8, rotary_dim=16)
        (write if step == "write" else convert)(shrunk if small else GPTJ_6B, folder)
    else:
        {"serve": serve, "int4": int4, "transformers": transformers}[step](folder, workloads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(STEPS)}; default: all")
    parser.add_argument("--folder", type=Path, help="keep the files here between steps")
    parser.add_argument("--small", action="store_true", help="a tiny shape, to try the script")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    if unknown := set(args.steps) - set(STEPS):
        parser.error(f"unknown step {unknown.pop()}")
    with tempfile.TemporaryDirectory(prefix="full-size-", dir="/var/tmp") as scratch:
        folder = Path(args.folder or scratch).resolve()
        for step in args.steps or STEPS:
            # A process for each step, so that none inherits another's memory or imports.
            child = get_context("spawn").Process(
                target=run_step, args=(step, folder, args.small, args.workloads)
            )
            child.start()
            child.join()
            if child.exitcode:
                raise SystemExit(f"{step} failed")


if __name__ == "__main__":
    main()
