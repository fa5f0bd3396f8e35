"""The device's side of decoding: from rows of logits to sampled tokens."""
