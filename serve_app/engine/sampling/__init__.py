"""From rows of logits to picked tokens, on the device."""
