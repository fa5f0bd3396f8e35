"""From an ingress to the replicas and back, in batches. `channel` and `membership` use Ray."""
