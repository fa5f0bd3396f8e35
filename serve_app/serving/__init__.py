"""The Ray Serve application: the weight owner, the replicas, the ingress and their autoscaling."""
