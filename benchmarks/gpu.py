"""Check the GPU path against transformers on a random-weight GPT-J-6B, and then time it.

    python -m benchmarks.gpu [--dtype bfloat16] [--quantize int4] [--kv-dtype int8]
    python -m benchmarks.gpu --count

It needs no Ray, no network and no files. `--count` needs no GPU either. Each figure is printed as
soon as it is known, and falling back to a slower path is a failure.
"""

import argparse
import statistics
import time

import torch

from benchmarks.cards import CARDS
from benchmarks.gpu_loads import LOAD_NAMES, loads
from benchmarks.harness.gpu_run import add_tiny_flag, failing_on_fallbacks
from benchmarks.harness.random_gptj import (
    Ours,
    Transformers,
    model_info,
    random_prompts,
    release_memory,
)
from serve_app.errors import GptjError
from serve_app.model.config import QUANTISED_BYTES

LARGEST_FOR_TRANSFORMERS = 64
"""The most requests to give transformers, which has no continuous batching."""
SECONDS_A_FIGURE = 8
CHECKED_PROMPTS = (1, 40, 300)
TOLERANCES = {
    "float32": 1e-3,
    "float16": 0.02,
    "bfloat16": 0.1,
    "int8": 0.1,
    "int4": 0.1,
    "fp8": 0.3,
}
"""The error allowed in a row of logits, relative to its norm.

transformers rounds sums to 16 bits.
"""


def tokens_a_second(contender, load):
    """Return the median rate of up to three runs on fresh prompts, prefill included."""
    warm_up = load._replace(lengths=[(prompt, min(new, 8)) for prompt, new in load.lengths[:64]])
    seconds = []
    contender.run(warm_up)
    while len(seconds) < 3 and sum(seconds) < SECONDS_A_FIGURE:
        start = time.perf_counter()
        contender.run(load)
        seconds.append(time.perf_counter() - start)
    return load.output_tokens / statistics.median(seconds)


def checked_engine(info):
    """Build our engine, check its logits against transformers', and return it."""
    torch.manual_seed(0)
    prompts = random_prompts(info.config, CHECKED_PROMPTS)
    expected = Transformers(info).forced_logits(prompts)
    release_memory()
    ours = Ours(info)
    print(ours.engine.describe(), flush=True)
    errors = (ours.forced_logits(prompts) - expected).norm(dim=1) / expected.norm(dim=1)
    error, settings = float(errors.max()), info.settings
    limit = max(
        TOLERANCES.get(name, 0) for name in (settings.quantize, settings.kv_dtype, info.dtype)
    )
    print(f"Logits differ from transformers' by at most {error:.1e} (limit {limit:g})", flush=True)
    if not error <= limit:
        raise GptjError("the logits are wrong, so nothing was timed")
    return ours


def time_transformers(info, chosen, our_rates):
    peer = Transformers(info)
    for load in chosen:
        if len(load.lengths) <= LARGEST_FOR_TRANSFORMERS and load.beams == 1:
            try:
                rate = tokens_a_second(peer, load)
            except torch.OutOfMemoryError:
                print(f"{load.name} in transformers: out of memory", flush=True)
                continue
            ratio = f"ours is {our_rates[load.name] / rate:.2f} times that"
            print(f"{load.name} in transformers: {rate:,.1f} tokens/s; {ratio}", flush=True)


def run(options):
    names = ("device", "dtype", "quantize", "kv_dtype", "gpu_path")
    info = model_info(options.tiny, **{name: vars(options)[name] for name in names})
    ours, rates = checked_engine(info), {}
    chosen = [load for load in loads(options.tokens) if load.name in options.loads]
    for load in chosen:
        rates[load.name] = rate = tokens_a_second(ours, load)
        line = f"{load.name}: {rate:,.1f} tokens/s"
        if options.tokens == 128 and not options.tiny:  # TensorRT-LLM's figures are for these.
            line += f", {rate / load.published:.2f} of TensorRT-LLM's {load.published:,} on an H100"
        print(line, flush=True)
    if options.transformers:
        del ours
        release_memory()
        time_transformers(info, chosen, rates)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--quantize", default="none", choices=["none", *QUANTISED_BYTES])
    parser.add_argument("--kv-dtype", default="auto", choices=["auto", "int8"])
    parser.add_argument("--gpu-path", default="graphs", choices=["graphs", "kernels", "plain"])
    parser.add_argument("--tokens", type=int, default=128, help="tokens in each prompt and output")
    parser.add_argument(
        "--loads", nargs="*", choices=LOAD_NAMES, default=LOAD_NAMES, help="loads to time (all)"
    )
    parser.add_argument("--transformers", action="store_true", help="also time transformers")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    add_tiny_flag(parser)
    counting = parser.add_argument_group("with no GPU")
    counting.add_argument("--count", action="store_true", help="count launches, and estimate rates")
    counting.add_argument("--cards", nargs="+", choices=CARDS, help="GPUs to estimate for (all)")
    options = parser.parse_args(arguments)
    if options.count:
        from benchmarks import gpu_count

        gpu_count.run(options)
        return
    with failing_on_fallbacks(options.device):
        run(options)


if __name__ == "__main__":
    main()
