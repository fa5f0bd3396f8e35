"""Where files come from: a folder, the hub, an archive or a URL."""
