"""Check the GPU path against transformers, then time both on a random-weight GPT-J-6B.

    python -m benchmarks.gpu [--dtype bfloat16] [--quantize int4] [--kv-dtype int8]
    python -m benchmarks.gpu --count

It needs no Ray, no network and no files. `--count` needs no card either.
"""

import argparse
import gc
import statistics
import sys
import time
import zlib
from dataclasses import replace
from functools import partial

import torch
from transformers import AutoModelForCausalLM, GPTJConfig

from benchmarks.cards import CARDS
from benchmarks.gpu_loads import add_requests, loads, numbered_tokenizer, steps
from benchmarks.host_time import RELEASE
from benchmarks.workloads import print_table
from serve_app.checkpoints.formats.stored import Stored
from serve_app.checkpoints.layouts.gptj import fuse, shapes
from serve_app.errors import GptjError
from serve_app.loading import build_engine
from serve_app.model.config import GPTJ_6B, QUANTISED_BYTES
from serve_app.model.machine.nvidia import gpu_fault
from serve_app.model.precision import prepare_part, torch_dtype
from serve_app.model.quantize import int4, widened
from serve_app.model.weights import Matrix
from serve_app.protocol.model_info import ModelInfo
from serve_app.protocol.options import Options
from serve_app.settings.engine import EngineSettings

TINY = replace(GPTJ_6B, vocab_size=500, width=256, layers=2, heads=1, inner=512, eos_token_id=0)
LARGEST_FOR_TRANSFORMERS = 64
"""It has no continuous batching, so it runs only the smaller loads."""
SECONDS_A_FIGURE = 15
BANDWIDTH_VALUES = {"cuda": 2**29, "cpu": 2**22}
CHECKED_PROMPTS, FORCED_TOKEN, FORCED_STEPS = (1, 40, 300), 7, 8
TOLERANCES = {
    "float32": 1e-3,
    "float16": 0.02,
    "bfloat16": 0.1,
    "int8": 0.1,
    "int4": 0.1,
    "fp8": 0.3,
}
"""In any row of logits, as a share of its length. transformers rounds every sum to 16 bits."""


def random_tensor(name, shape, card):
    """The same on every reading, so that the device need hold only one model at a time."""
    generator = torch.Generator(card.device).manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(shape, generator=generator, device=card.device)
    if len(shape) == 1:
        noise.mul_(0.1).add_(name.endswith("weight"))
    elif "wte" not in name:
        noise.mul_(shape[1] ** -0.5)
    if len(shape) == 2 and card.settings.quantize == "int4":
        # Values that int4 holds exactly, so that only the kernels can differ from transformers.
        noise = widened(int4.rounded(Matrix(noise, noise[:, 0])))
    return noise.to("cpu", torch_dtype(card.dtype))


def random_tensors(card):
    dtype = torch_dtype(card.dtype)
    return {
        name: Stored(name, shape, dtype, partial(random_tensor, name, shape, card))
        for name, shape in shapes(card.config).items()
    }


class Ours:
    def __init__(self, card):
        scheme, dtype = card.settings.quantize, torch_dtype(card.dtype)
        parts = (
            prepare_part(part, "a random tensor", card.config, card.device, dtype, scheme)
            for part in fuse(card.config, random_tensors(card))
        )
        self.engine = build_engine(card, parts)

    def run(self, load):
        add_requests(self.engine, load.lengths, num_beams=load.beams)
        for _ in steps(self.engine):
            pass

    def forced_logits(self, prompts):
        options = Options(
            max_tokens=FORCED_STEPS, temperature=0, ignore_eos=True, logit_bias={FORCED_TOKEN: 100}
        )
        requests = [
            self.engine.processor.request(own, options, return_logits=True) for own in prompts
        ]
        for request in requests:
            self.engine.add(request)
        found = {event.request_id: event for events in steps(self.engine) for event in events}
        return torch.cat([torch.tensor(found[request.id].logits) for request in requests])


class Transformers:
    def __init__(self, card):
        config, self.device = card.config, card.device
        shape = GPTJConfig(
            vocab_size=config.vocab_size,
            n_embd=config.width,
            n_layer=config.layers,
            n_head=config.heads,
            n_inner=config.inner,
            rotary_dim=config.rotary_dim,
            bos_token_id=None,
            eos_token_id=None,
        )
        with torch.device(card.device):
            self.model = AutoModelForCausalLM.from_config(shape, dtype=torch_dtype(card.dtype))
        self.model.eval().requires_grad_(False)
        for name, tensor in random_tensors(card).items():
            self.model.get_parameter(name).copy_(tensor.read())

    def run(self, load):
        (length, count), batch = load.lengths[0], len(load.lengths)
        ids = torch.randint(self.model.config.vocab_size, (batch, length)).to(self.device)
        mask = torch.ones_like(ids)
        self.model.generate(ids, attention_mask=mask, max_new_tokens=count).tolist()

    def forced_logits(self, prompts):
        texts = [[prompt + [FORCED_TOKEN] * (FORCED_STEPS - 1)] for prompt in prompts]
        outputs = [self.model(torch.tensor(text, device=self.device)) for text in texts]
        return torch.cat([output.logits[0, -FORCED_STEPS:].float().cpu() for output in outputs])


def random_prompts(config, lengths):
    return [torch.randint(config.vocab_size, (length,)).tolist() for length in lengths]


def tokens_a_second(contender, load):
    """The median of up to three runs after a warm-up, on fresh prompts, prefill included."""
    warm_up = load._replace(lengths=[(prompt, min(new, 8)) for prompt, new in load.lengths[:64]])
    seconds = []
    try:
        contender.run(warm_up)
        while len(seconds) < 3 and sum(seconds) < SECONDS_A_FIGURE:
            start = time.perf_counter()
            contender.run(load)
            seconds.append(time.perf_counter() - start)
    except torch.OutOfMemoryError:
        return None
    return load.output_tokens / statistics.median(seconds)


def bandwidth(device):
    memory, best = torch.ones(BANDWIDTH_VALUES[device], device=device), 0.0
    for _ in range(6):
        start = time.perf_counter()
        torch.stack([memory.sum() for _ in range(8)]).tolist()
        best = max(best, 8 * memory.nbytes / (time.perf_counter() - start))
    return best


def make_card(options):
    config = TINY if options.tiny else GPTJ_6B
    # Random weights repeat themselves, which would flatter speculation.
    given = {
        name: vars(options)[name]
        for name in ("device", "dtype", "quantize", "kv_dtype", "gpu_path")
    }
    return ModelInfo(
        name="a tiny random GPT-J" if options.tiny else "a random GPT-J-6B",
        config=config,
        device=options.device,
        dtype=options.dtype,
        settings=EngineSettings(**given, speculate=0),
        tokenizer_json=numbered_tokenizer(config.vocab_size),
    )


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def run(options):
    card, tokens = make_card(options), options.tokens
    config, speed = card.config, bandwidth(card.device)
    hardware = torch.cuda.get_device_name() if card.device == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}, reading {speed / 1e9:.0f} GB/s")
    torch.manual_seed(0)
    prompts = random_prompts(config, CHECKED_PROMPTS)
    expected = Transformers(card).forced_logits(prompts)
    release_memory()

    ours = Ours(card)
    print(ours.engine.describe())
    error = float(
        ((ours.forced_logits(prompts) - expected).norm(dim=1) / expected.norm(dim=1)).max()
    )
    limit = max(
        TOLERANCES.get(name, 0) for name in (options.quantize, options.kv_dtype, card.dtype)
    )
    print(f"Logits differ from transformers' by at most {error:.1e} (limit {limit:g})")
    if not error <= limit:
        raise GptjError("the logits are wrong, so nothing was timed")
    timed = [(load, tokens_a_second(ours, load)) for load in loads(tokens)]
    del ours
    release_memory()

    peer, rows = Transformers(card), []
    for load, rate in timed:
        small = len(load.lengths) <= LARGEST_FOR_TRANSFORMERS and load.beams == 1
        theirs = tokens_a_second(peer, load) if small else None
        rows.append(
            {
                "Load": load.name,
                "Ours": f"{rate:.1f}",
                "transformers": f"{theirs:.1f}" if theirs else "",
                "TensorRT-LLM on an H100": load.published,
                "Ours / TensorRT-LLM": f"{rate / load.published:.2f}",
            }
        )
    print(f"\nOutput tokens a second, with {tokens} in and out; the published ones are for 128\n")
    print_table(rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--quantize", default="none", choices=["none", *QUANTISED_BYTES])
    parser.add_argument("--kv-dtype", default="auto", choices=["auto", "int8"])
    parser.add_argument("--gpu-path", default="graphs", choices=["graphs", "kernels", "plain"])
    parser.add_argument("--tokens", type=int, default=128, help="in each prompt and each output")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--tiny", action="store_true", help="a small shape, to try the script")
    counting = parser.add_argument_group("with no card")
    counting.add_argument("--count", action="store_true", help="count launches, and estimate rates")
    counting.add_argument("--cards", nargs="+", choices=CARDS, help="to estimate for; default: all")
    counting.add_argument(
        "--against", default=RELEASE, help="the commit to compare the host's time with, or ''"
    )
    options = parser.parse_args(arguments)
    if options.count:
        from benchmarks import gpu_count

        gpu_count.run(options)
        return
    if options.device == "cuda" and (fault := gpu_fault()):
        sys.exit(f"{fault}. --device cpu --tiny tries the script without a GPU")
    try:
        run(options)
    except GptjError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
