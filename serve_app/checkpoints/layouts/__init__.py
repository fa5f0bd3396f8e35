"""A reader for each layout in which GPT-J's weights are stored."""
