"""Sources of a model's files: a local folder, the hub, a bucket, an archive or a URL."""
