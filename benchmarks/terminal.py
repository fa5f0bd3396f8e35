"""Time `gptj complete --model` and `gptj chat --model`, from the launch to the first text.

python -m benchmarks.terminal --model EleutherAI/pythia-70m [--rounds 5]
"""

import argparse
import os
import statistics
import subprocess
import sys
import time


def seconds(command: str, model: str) -> tuple[float, float]:
    """Return the time to the command's first byte of text, and the CPU time of its whole run."""
    flags = ["--model", model, "--temperature", "0", "--max-tokens", "4"]
    before = os.times()
    launched = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "serve_app", command, *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        process.stdin.write(b"Once upon a time")
        process.stdin.close()
        process.stdout.read(1)
        waited = time.monotonic() - launched
        errors = process.stderr.read().decode()
    if process.returncode:
        raise SystemExit(errors)
    after = os.times()
    user = after.children_user - before.children_user
    return waited, user + after.children_system - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    seconds("chat", args.model)  # This fills the page cache and compiles the kernels.
    for command in ("complete", "chat"):
        waits, cpu = zip(*(seconds(command, args.model) for _ in range(args.rounds)), strict=True)
        print(
            f"gptj {command}: first text after {statistics.median(waits):.2f} s "
            f"({min(waits):.2f} to {max(waits):.2f}), {statistics.median(cpu):.2f} s of CPU in all"
        )


if __name__ == "__main__":
    main()
