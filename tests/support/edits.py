"""Small transformers models of each architecture, and low-rank edits applied to their weights."""

import copy

import torch

TOKENS = {"vocab_size": 272, "bos_token_id": 256, "eos_token_id": 256}
IDS = list(range(3, 120, 3))
"""A text of more than two KV blocks, so that a stale cached prefix would show."""


def small_model(architecture, **changes):
    import transformers as hf

    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4} | TOKENS
    own = {"intermediate_size": 96} if architecture == "gpt_neox" else {"rotary_dim": 8}
    config = hf.AutoConfig.for_model(architecture, **shape | own | changes)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.15
    return model


def random_edits(model, rank):
    """Return (keys, values) for each linear module of the model's last layer."""
    return {
        f"{name}.weight": (
            torch.randn(one.in_features, rank) / 8,
            torch.randn(one.out_features, rank),
        )
        for name, one in model.named_modules()
        if isinstance(one, torch.nn.Linear) and ".1." in name
    }


@torch.no_grad()
def edited(model, edits):
    """Return a copy of the model in which each weight has gained `values @ keys.T`."""
    model = copy.deepcopy(model)
    for name, pair in edits.items():
        keys, values = (torch.as_tensor(one).reshape(len(one), -1) for one in pair)
        model.get_parameter(name.removesuffix(".weight") + ".weight").add_(values @ keys.T)
    return model


@torch.no_grad()
def assert_scores_as(llm, model, tolerance=1e-4, **options):
    logprobs = model(torch.tensor([IDS])).logits[0, :-1].float().log_softmax(1)
    wanted = logprobs[range(len(logprobs)), IDS[1:]][-6:]
    [score] = llm.score(IDS[-6:], IDS[:-6], **options)
    torch.testing.assert_close(torch.tensor(score.token_logprobs), wanted, atol=tolerance, rtol=0)
