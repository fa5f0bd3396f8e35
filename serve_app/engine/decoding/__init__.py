"""From picked tokens to choices, beams, drafts and text. No torch."""
