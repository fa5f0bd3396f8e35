"""What transformers gives when hooks make the changes that the option `interventions` describes."""

from functools import partial

import numpy as np
import torch

from tests.support.engines import reference


def random_vectors(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def hooked(folder, ids, interventions=(), prompt_length=None):
    """Return the states [layers + 1, tokens, width] and the logits of one sequence."""
    model, states = reference(folder), []

    def hook(layer, module, args, kwargs):
        hidden = (args[0] if args else kwargs["hidden_states"])[0]
        for item in (item for item in interventions if item["layer"] == layer):
            [kind] = item.keys() & {"add", "set", "remove"}
            positions, scale = item.get("positions", range(len(ids))), item.get("scale", 1)
            vectors = torch.as_tensor(item[kind]).detach().float().expand(len(positions), -1)
            for position, vector in zip(positions, vectors, strict=True):
                row = position + (prompt_length or len(ids)) if position < 0 else position
                if row < len(ids):
                    along = (hidden[row] @ vector) / (vector @ vector) * vector
                    hidden[row] = {
                        "add": hidden[row] + scale * vector,
                        "set": scale * vector,
                        "remove": hidden[row] - scale * along,
                    }[kind]
        states.append(hidden.clone())

    handles = [
        module.register_forward_pre_hook(partial(hook, layer), with_kwargs=True)
        for layer, module in enumerate([*model.transformer.h, model.transformer.ln_f])
    ]
    try:
        logits = model(torch.tensor([ids])).logits[0]
    finally:
        for handle in handles:
            handle.remove()
    return torch.stack(states), logits


def hooked_greedy(folder, prompt, count, interventions):
    ids = list(prompt)
    for _ in range(count):
        logits = hooked(folder, ids, interventions, len(prompt))[1]
        ids.append(logits[-1, :50257].argmax().item())  # The padding rows are never generated.
    return ids[len(prompt) :]


def hooked_logprobs(folder, context, text, interventions=()):
    """Return the log-probability of each token of `text`. Its last token is not run."""
    ids = [*context, *text]
    rows = hooked(folder, ids[:-1], interventions, len(ids))[1][len(context) - 1 :]
    return rows.log_softmax(-1)[range(len(text)), text].tolist()
