"""A GPT-J with random weights, in our engine and in transformers. It needs no files."""

import gc
import zlib
from dataclasses import is_dataclass, replace
from functools import partial

import torch
from transformers import AutoModelForCausalLM, GPTJConfig

from benchmarks.gpu_loads import add_requests, numbered_tokenizer, steps
from serve_app.checkpoints.formats.stored import Stored
from serve_app.checkpoints.layouts.gptj import fuse, shapes
from serve_app.loading import build_engine
from serve_app.model.config import GPTJ_6B
from serve_app.model.precision import prepare_part, torch_dtype
from serve_app.model.quantize import int4, widened
from serve_app.model.weights import Matrix
from serve_app.protocol.model_info import ModelInfo
from serve_app.protocol.options import Options
from serve_app.settings.engine import EngineSettings

TINY = replace(GPTJ_6B, vocab_size=500, width=256, layers=2, heads=1, inner=512, eos_token_id=0)
FORCED_TOKEN, FORCED_STEPS = 7, 8


def model_info(tiny, **settings):
    config = TINY if tiny else GPTJ_6B
    return ModelInfo(
        name="a tiny random GPT-J" if tiny else "a random GPT-J-6B",
        config=config,
        device=settings["device"],
        dtype=settings["dtype"],
        # Random weights repeat themselves, which would flatter speculation.
        settings=EngineSettings(**settings, speculate=0),
        tokenizer_json=numbered_tokenizer(config.vocab_size),
    )


def random_tensor(name, shape, info):
    """Generate a weight, seeded by its name, so the device need hold only one model at a time."""
    generator = torch.Generator(info.device).manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(shape, generator=generator, device=info.device)
    if len(shape) == 1:
        noise.mul_(0.1).add_(name.endswith("weight"))
    elif "wte" not in name:
        noise.mul_(shape[1] ** -0.5)
    if len(shape) == 2 and info.settings.quantize == "int4":
        # Values that int4 holds exactly, so that only the kernels can differ from transformers.
        noise = widened(int4.rounded(Matrix(noise, noise[:, 0])))
    # Matrices stay on the device to be quantised, which would take a CPU minutes.
    return noise.to(info.device if len(shape) == 2 else "cpu", torch_dtype(info.dtype))


def random_tensors(info):
    dtype = torch_dtype(info.dtype)
    return {
        name: Stored(name, shape, dtype, partial(random_tensor, name, shape, info))
        for name, shape in shapes(info.config).items()
    }


class Ours:
    def __init__(self, info):
        scheme, dtype = info.settings.quantize, torch_dtype(info.dtype)
        parts = (
            prepare_part(part, "a random tensor", info.config, info.device, dtype, scheme)
            for part in fuse(info.config, random_tensors(info))
        )
        self.engine = build_engine(info, map(_as_served, parts))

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
    def __init__(self, info):
        config, self.device = info.config, info.device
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
        with torch.device(info.device):
            self.model = AutoModelForCausalLM.from_config(shape, dtype=torch_dtype(info.dtype))
        self.model.eval().requires_grad_(False)
        for name, tensor in random_tensors(info).items():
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


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def _as_served(part):
    """Move a part to the host, as a replica would get it, and free the GPU memory that made it."""
    for name, value in vars(part).items():
        if value is not None and not isinstance(value, int):
            moved = _as_served(value) if is_dataclass(value) else value.cpu()
            part = replace(part, **{name: moved})
    torch.cuda.empty_cache()
    return part
