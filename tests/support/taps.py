"""Steps and requests with taps, and the same edits as forward hooks in transformers."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from serve_app.model.dummy_batches import Span, dummy_batch
from serve_app.model.residual import Edit, Read, Taps
from serve_app.protocol.residual import Change, Reading
from tests.support.engines import ask


def prompts_batch(lengths, vocabulary=256):
    """Return a step of random, uncached prompts, whose last tokens are its output rows."""
    batch = dummy_batch([Span(0, length) for length in lengths], sinks=0)
    tokens = np.random.default_rng(0).integers(vocabulary, size=sum(lengths))
    return replace(batch, tokens=tokens, output_rows=batch.starts[1:] - 1)


def random_edit(layer, kind, rows, width, scale=1.5, each=False):
    """Return an edit with one random vector, or with one for `each` row."""
    generator = np.random.default_rng([layer, len(kind), *rows])
    vectors = generator.standard_normal((len(rows) if each else 1, width), np.float32)
    if kind == "remove":
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return Edit(layer, kind, np.array(rows), vectors, scale)


def every_kind_of_edit(layers, tokens, width):
    """Return edits in no order of layers. Several meet at a row, where their order matters."""
    edit = partial(random_edit, width=width)
    return [
        edit(layers, "add", [tokens - 1, 0]),
        edit(1, "remove", range(tokens), scale=1.0),
        edit(0, "set", [2, 1], each=True),
        edit(1, "add", range(1, tokens, 2), scale=-2.0, each=True),
        edit(1, "remove", [3, tokens - 1], scale=0.5, each=True),
        edit(layers - 1, "add", [4]),
        edit(layers - 1, "set", [4, 0], scale=0.5),
        edit(layers, "remove", [tokens - 1]),
    ]


def every_state(batch, edits, depth):
    """Return the batch with these edits, and with a read of every row of every layer."""
    rows = np.arange(len(batch.tokens))
    return replace(batch, taps=Taps(edits, [Read(n, rows) for n in range(depth + 1)], depth))


@torch.no_grad()
def with_hooks(model, batch, edits):
    """Return transformers' states [layers + 1, tokens, width] and logits for a step of prompts."""
    trunk = model.base_model
    blocks, norm = (
        (trunk.h, trunk.ln_f) if hasattr(trunk, "h") else (trunk.layers, trunk.final_layer_norm)
    )
    states, logits = [[] for _ in range(len(blocks) + 1)], []

    def hook(layer, module, args, kwargs):
        hidden = (args[0] if args else kwargs["hidden_states"])[0]
        for edit in (edit for edit in edits if edit.layer == layer):
            vectors = torch.from_numpy(edit.vectors).expand(len(edit.rows), -1)
            for row, vector in zip(edit.rows - start, vectors, strict=True):
                if 0 <= row < len(hidden):
                    hidden[row] = {
                        "add": hidden[row] + edit.scale * vector,
                        "set": edit.scale * vector,
                        "remove": hidden[row] - edit.scale * (hidden[row] @ vector) * vector,
                    }[edit.kind]
        states[layer].append(hidden.clone())

    handles = [
        module.register_forward_pre_hook(partial(hook, layer), with_kwargs=True)
        for layer, module in enumerate([*blocks, norm])
    ]
    for start, end in pairwise(batch.starts):
        logits.append(model(torch.from_numpy(batch.tokens[None, start:end])).logits[0])
    for handle in handles:
        handle.remove()
    return torch.stack([torch.cat(layer) for layer in states]), torch.cat(logits)


def looking_inside(engine, prompt, layers, width):
    """Return requests that steer, read and score a prompt. The first one overflows."""
    vectors = random_edit(0, "remove", range(3), width, each=True).vectors
    end = len(prompt) - 1
    steering = (
        Change(1, "add", vectors[:1], 3.0),
        Change(layers, "remove", vectors[1:2]),
        Change(0, "set", vectors[1:], 2.0, (end + 2, end)),
    )
    writing = {"max_tokens": 4, "min_tokens": 4, "temperature": 0}
    scoring = {"max_tokens": 0, "score_from": 1, "logprobs": 2}
    asks = [
        (writing, {"changes": (Change(1, "add", vectors[:1], 1e30, (end,)),)}),
        (writing, {"changes": steering, "reading": Reading((layers, 0), new_tokens=True)}),
        (writing, {}),
        ({"max_tokens": 0}, {"reading": Reading((1, 0), (end, 1))}),
        ({"max_tokens": 0}, {"changes": steering, "reading": Reading((1, layers), (end,), lens=2)}),
        (scoring, {"answers": (5, 9)}),
        (scoring, {"answers": (7,)}),
    ]
    return [replace(ask(engine, prompt, **options), **more) for options, more in asks]


def assert_same_insides(found, expected, atol):
    """Compare two engines' results of `looking_inside`."""
    assert [own[0].error_field for own in found] == ["interventions"] + [None] * 6
    assert found[6][0].cached_tokens > 0
    assert found[1][0].token_ids != found[2][0].token_ids
    for (ours,), (theirs,) in zip(found[1:], expected[1:], strict=True):
        assert ours.token_ids == theirs.token_ids
        torch.testing.assert_close(_numbers(ours), _numbers(theirs), atol=atol, rtol=0)


def _numbers(output):
    scores = [score.logprob for score in output.prompt_scores or ()]
    return [output.prompt_states, output.new_states, output.lens, scores]
