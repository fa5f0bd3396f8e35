"""Tensor and pipeline parallelism: what each rank holds, and how ranks communicate.

Needs no Ray.
"""
