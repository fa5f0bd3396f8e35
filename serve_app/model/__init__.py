"""The model, which turns a batch into logits: the forward pass, its back ends and the KV cache."""
