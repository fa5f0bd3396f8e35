"""Chat: turns a conversation into a prompt, and the generated text into a reply with tool calls."""
