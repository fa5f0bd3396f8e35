"""Measures `gptj batch` on Ray: its throughput against the bare engine, and its peak memory.

python -m benchmarks.offline throughput gptj-1b
python -m benchmarks.offline memory EleutherAI/pythia-70m
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import typer

from benchmarks.harness.private_ray import private_processes, private_ray

cli = typer.Typer(add_completion=False)


def write_rows(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def run_batch(folder, settings, watch=None):
    """Run the job and return its summary line. `watch(process, env)` is called while it runs."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    paths = [folder / "in.jsonl", folder / "out.jsonl"]
    command = [sys.executable, "-m", "serve_app", "batch", *paths, "--overwrite", *flags]
    command += ["--address", "local"]
    with private_ray() as env, (folder / "log").open("w+") as log:
        with subprocess.Popen(command, env=env, stderr=log) as job:
            while watch and job.poll() is None:
                watch(job, env)
                time.sleep(0.5)
        log.seek(0)
        said = log.read()
    if job.returncode:
        sys.exit(said)
    return re.search(r"^Ran .*", said, re.MULTILINE)[0]


def engine_alone(rows, settings):
    """Return the bare engine's tokens a second, with every request queued from the start."""
    from serve_app.loading import build_engine, prepare
    from serve_app.protocol.options import Options
    from serve_app.settings.engine import EngineSettings

    engine = build_engine(*prepare(EngineSettings(**settings)))
    for row in rows:
        options = Options(max_tokens=row["max_tokens"], temperature=0, ignore_eos=True)
        engine.add(engine.processor.request(row["prompt"], options))
    start, tokens = time.perf_counter(), 0
    while engine.busy:
        tokens += sum(len(event.token_ids) for event in engine.step())
    return tokens / (time.perf_counter() - start)


@cli.command()
def throughput(model: str, rows: int = 256, max_batch_size: int = 32, repeats: int = 3):
    """Compare a job's rate with the bare engine's, on rows of 8 to 32 tokens in and 8 to 48 out."""
    draw = random.Random(0)
    work = [
        {
            "prompt": draw.choices(range(1000, 30000), k=draw.randint(8, 32)),
            "max_tokens": draw.randint(8, 48),
            "temperature": 0,
            "ignore_eos": True,
        }
        for _ in range(rows)
    ]
    settings = {
        "model": model,
        "max_batch_size": max_batch_size,
        "kv_cache_tokens": 128 * max_batch_size,
        "speculate": 0,
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(Path(scratch, "in.jsonl"), work)
        for _ in range(repeats):
            alone = engine_alone(work, settings)
            summary = run_batch(Path(scratch), settings)
            job = float(re.search(r"([\d.]+) new tokens/s", summary)[1])
            print(f"engine {alone:.1f} tokens/s, gptj batch {job:.1f}: {job / alone:.1%}")


@cli.command()
def memory(model: str, rows: int = 2000):
    """Measure peak PSS at `rows` rows and at ten times as many.

    Each row has a 4 kB id, which passes through the whole job but costs the model nothing.
    """
    for count in (rows, 10 * rows):
        peak = Counter()

        def watch(job, env, peak=peak):
            now = Counter()
            for process in private_processes(env):
                with suppress(psutil.Error):
                    size = process.memory_full_info().pss
                    now.update(all=size, command=size * (process.pid == job.pid))
            peak |= now

        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "in.jsonl")
            write_rows(path, ({"id": f"{n:04096}", "prompt": [n % 50000]} for n in range(count)))
            settings = {"model": model, "max_tokens": 1, "temperature": 0, "kv_cache_tokens": 4096}
            summary = run_batch(Path(scratch), settings, watch)
            print(
                f"{count} rows, {path.stat().st_size / 1e6:.0f} MB: the command peaks at "
                f"{peak['command'] / 1e6:.0f} MB, and with all of Ray at {peak['all'] / 1e6:.0f} MB"
                f"\n  {summary}"
            )


if __name__ == "__main__":
    cli()
