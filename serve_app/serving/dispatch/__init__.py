"""Carries requests from an ingress to the replicas, and their outputs back, many in each Ray call.

`dispatcher` places each request, on a replica that `router` picks and `quarantine` allows.
`replica_set` knows which replicas there are, and hands over from the old to the new in an update.
It has a `replica_client` for each, and hears of them from Serve through `discovery`.
"""
