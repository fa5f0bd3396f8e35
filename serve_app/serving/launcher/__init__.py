"""The process that runs `serve run` or `gptj serve`."""
