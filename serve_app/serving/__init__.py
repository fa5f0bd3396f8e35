"""Ray Serve: the weight store, the replicas, the ingress, and how they start, scale and stop."""
