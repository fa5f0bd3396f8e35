"""A mesh-transformer-jax model: its parameter tree, its files, and its forward pass by shards."""

import json

import numpy as np
import torch
import torch.nn.functional as F

from tests.checkpoints.builders import IDS, ROWS, byte_tokenizer

WIDTH, HEADS, ROTARY = 64, 8, 4


class MeshModel:
    def __init__(self, layers=12, shards=2, dtype=torch.bfloat16, rotary=ROTARY, seed=0):
        self.layers, self.shards, self.rotary = layers, shards, rotary
        generator = torch.Generator().manual_seed(seed)

        def random(*shape, std):
            return (torch.randn(shards, *shape, generator=generator) * std).to(dtype)

        def linear(inputs, outputs, bias=True, std=WIDTH**-0.5):
            weight = {"w": random(inputs, outputs, std=std)}
            return weight | ({"b": random(outputs, std=0.1)} if bias else {})

        def norm():
            leaves = {"scale": 1 + random(WIDTH, std=0.1), "offset": random(WIDTH, std=0.1)}
            for leaf in leaves.values():
                leaf[1:] = random(WIDTH, std=50)[1:]
            return leaves

        part = WIDTH // shards
        self.params = {
            "embedding_shard/~/linear": linear(ROWS // shards, WIDTH, std=1),
            "projection_shard/~/linear": linear(WIDTH, ROWS // shards),
            "projection_shard/~/replicated_layer_norm": norm(),
        }
        for n in range(layers):
            # Haiku numbers the modules in the order they are made: q, v, k, out, then the MLP.
            modules = {
                "linear": linear(WIDTH, part, bias=False),
                "linear_1": linear(WIDTH, part, bias=False),
                "linear_2": linear(WIDTH, part, bias=False),
                "linear_3": linear(part, WIDTH, bias=False),
                "linear_4": linear(WIDTH, 4 * part),
                "linear_5": linear(4 * part, WIDTH, std=0.5 * WIDTH**-0.5),
                "replicated_layer_norm": norm(),
            }
            self.params |= {f"layer_{n}/~/{name}": modules[name] for name in modules}

    def training_json(self, path):
        config = {"layers": self.layers, "d_model": WIDTH, "n_heads": HEADS, "n_vocab": ROWS}
        config |= {"norm": "layernorm", "pe": "rotary", "seq": 64, "cores_per_replica": self.shards}
        path.write_text(
            json.dumps(config | ({"pe_rotary_dims": self.rotary} if self.rotary else {}))
        )
        return path

    def save(self, step, full=False):
        state = {"params": self.params, "step": torch.full((self.shards,), 7)}
        if full:
            moments = [leaf + 1 for leaf in _flatten(self.params)]
            state["opt_state"] = [state["step"], moments, moments, state["step"]]
        leaves = _flatten(state)
        for shard in range(self.shards):
            (step / f"shard_{shard}").mkdir(parents=True)
            for piece, chosen in enumerate(np.array_split(np.arange(len(leaves)), 16)):
                arrays = (_numpy(leaves[n][shard]) for n in chosen)
                np.savez(step / f"shard_{shard}/{piece}.npz", *arrays)
        return step

    def options(self, folder):
        """What a reader must be told besides the source."""
        (folder / "tokenizer").mkdir()
        byte_tokenizer().save(str(folder / "tokenizer/tokenizer.json"))
        training = self.training_json(folder / "training.json")
        return {"training_config": str(training), "tokenizer": str(folder / "tokenizer")}

    def logits(self):
        each, rows = range(self.shards), ROWS // self.shards
        one_hot = F.one_hot(IDS[0], ROWS).float().split(rows, dim=1)
        x = sum(self._linear("embedding_shard/~/linear", s, one_hot[s]) for s in each)
        for n in range(self.layers):
            normed = self._norm(f"layer_{n}", x)
            x = x + sum(self._block(f"layer_{n}/~/linear", s, normed) for s in each)
        x = self._norm("projection_shard", x)
        return torch.cat([self._linear("projection_shard/~/linear", s, x) for s in each], dim=1)

    def _linear(self, name, shard, x):
        module = self.params[name]
        return x @ module["w"][shard].float() + (module["b"][shard] if "b" in module else 0)

    def _norm(self, owner, x):
        norm = self.params[f"{owner}/~/replicated_layer_norm"]
        return F.layer_norm(x, (WIDTH,), norm["scale"][0].float(), norm["offset"][0].float())

    def _block(self, name, shard, x):
        q, v, k = (
            self._linear(name + suffix, shard, x).view(len(x), -1, WIDTH // HEADS).transpose(0, 1)
            for suffix in ("", "_1", "_2")
        )
        mixed = F.scaled_dot_product_attention(self._turn(q), self._turn(k), v, is_causal=True)
        attention = self._linear(f"{name}_3", shard, mixed.transpose(0, 1).flatten(1))
        inner = F.gelu(self._linear(f"{name}_4", shard, x), approximate="tanh")
        return attention + self._linear(f"{name}_5", shard, inner)

    def _turn(self, heads):
        span = self.rotary or WIDTH // HEADS
        angles = torch.arange(heads.shape[1])[:, None] * 10000 ** (-torch.arange(0, span, 2) / span)
        pairs = torch.complex(heads[..., 0:span:2], heads[..., 1:span:2]) * torch.exp(1j * angles)
        return torch.cat([torch.view_as_real(pairs).flatten(-2), heads[..., span:]], dim=-1)


def _flatten(tree):
    """As jax.tree_flatten does: dictionaries in the order of their keys."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    branches = [tree[key] for key in sorted(tree)] if isinstance(tree, dict) else tree
    return [leaf for branch in branches for leaf in _flatten(branch)]


def _numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view("V2")
    return tensor.numpy()
