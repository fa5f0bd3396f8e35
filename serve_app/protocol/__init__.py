"""What every package speaks: options, requests, events, the model card and text. No torch."""
