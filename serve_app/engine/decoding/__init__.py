"""The host's side of decoding: choices, beams, drafts, grammars and text. It imports no torch."""
