"""Estimates the memory traffic and arithmetic that a simulated launch would have on a real GPU."""

from collections import Counter

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.cards import CardSpec
from serve_app.model.gpu import tiles

GATHERS = ("index", "index_select", "gather", "embedding")
SCATTERS = ("index_put_", "index_copy_", "index_add_", "index_fill_")
KV_CACHE_DIMENSIONS = 6


def cost(launch) -> Counter:
    """Return a launch's `bytes` of memory traffic and its `flops`, or `fp8_flops` in FP8.

    `kv_read` and `kv_copied` are parts of the bytes. Nothing is assumed to stay in the GPU's cache
    between two reads, except a prompt's KV within the prefill kernel.
    """
    name, given = launch.name, launch.arguments
    if name in ("decode", "prefill"):
        return _attention(name, given)
    if name in GATHERS:
        return _indexing(given, 2 * given["result"].nbytes)
    if name in SCATTERS:
        values = given.get("values", given.get("source", given.get("index")))
        return _indexing(given, 2 * values.nbytes)
    found = Counter(bytes=_pointwise_bytes(name, given))
    if name in ("mm", "addmm", "_scaled_mm_v2"):
        flops = 2 * given["result"].numel() * len(given["mat2"])
        found["fp8_flops" if name == "_scaled_mm_v2" else "flops"] = flops
    elif name == "product":
        found["flops"] = 2 * given["out"].numel() * given["x"].shape[1]
    return found


def seconds(costs: Counter, spec: CardSpec) -> float:
    """Return a launch's time at the GPU's full bandwidth or arithmetic, whichever is the limit."""
    arithmetic = costs["flops"] / spec.flops_16_bit + costs["fp8_flops"] / (spec.flops_fp8 or 1)
    return max(costs["bytes"] / spec.bandwidth, arithmetic)


def _pointwise_bytes(name: str, given: dict) -> int:
    sizes = {key: _nbytes(value) for key, value in given.items()}
    if name.endswith("_") or "out" in given:
        sizes.pop("result", None)
    if given.get("WRITES_OUT") is False:
        del sizes["out"]
    if name == "add_and_norm" and given["update"] is not None:
        sizes["hidden"] *= 2
    if name == "rotate_and_store":  # It reads q, k and v, and writes k, v and two queries.
        return 7 * sizes["queries"] // 2
    if name == "restore":  # It reads only the weights of the outputs that it writes.
        share = len(given["out"]) / given["outputs"]
        return sizes.pop("out") + int(share * sum(sizes.values()))
    if name == "merge_and_activate":  # `decode` counts both the write and the read of these.
        del sizes["partials"]
        sizes["fused"] = len(given["fused"]) * given["INNER"] * given["fused"].itemsize
    return sum(sizes.values())


def _nbytes(values) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))


def _indexing(given: dict, moved: int) -> Counter:
    of_the_cache = "self" in given and given["self"].dim() == KV_CACHE_DIMENSIONS
    return Counter(bytes=moved, kv_copied=moved if of_the_cache else 0)


def _attention(name: str, given: dict) -> Counter:
    work, keys = given["tiles"].numpy(), given["keys"]
    if name == "decode":
        work = work[: int(given["tile_count"])]
    seen = work[:, tiles.END] - work[:, tiles.FIRST]
    token_bytes = 2 * keys[0].nbytes // keys.shape[2]
    width, queries = given["HEADS"] * given["HEAD"], int(work[:, tiles.COUNT].sum())
    if name == "decode":
        read = int(seen.sum()) * token_bytes
        results = 2 * queries * given["partials"][0].nbytes
    else:
        tables = work[:, tiles.TABLE]
        read = sum(int(seen[tables == table].max()) for table in np.unique(tables)) * token_bytes
        results = queries * width * given["out"].itemsize
    return Counter(
        bytes=read + results + queries * width * given["queries"].itemsize,
        kv_read=read,
        flops=4 * width * int((seen * work[:, tiles.COUNT]).sum()),
    )
