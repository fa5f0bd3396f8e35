"""Carries requests from an ingress to the replicas, and their outputs back, many in each Ray call.

`dispatcher` places each request on a replica that `router` picks, `quarantine` allows and
`fairness` finds room on. `replica_set` tracks the replicas through starts, failures and updates,
and keeps a `replica_client` for each. It learns of them from Serve through `discovery`.
"""
