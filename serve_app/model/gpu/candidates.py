"""The tile sizes that `gptj tune` tries for each kernel."""

from dataclasses import replace

from serve_app.model.gpu.tuning import (
    ONE_QUERY,
    ONE_ROW,
    THREE_PROGRAMS,
    AttentionTile,
    ProductTile,
    Slot,
    Tile,
    Tuning,
)


def candidates(slot: Slot, defaults: Tuning, tensor_cores: bool) -> list[Tile]:
    """Return the tile sizes to try for one kernel: the default first, then the likeliest winners.

    `slot` names an attention kernel, or is the row count of a quantised matmul.
    """
    default = defaults.tile(slot)
    others: list[Tile]
    if isinstance(slot, int):
        others = _products(slot, tensor_cores)
    elif slot == "prefill":
        others = _prefills(tensor_cores)
    else:
        assert isinstance(default, AttentionTile)
        others = _decodes(default, tensor_cores, shared=slot == "shared")
    return list(dict.fromkeys([default, *others]))


def _decodes(default: AttentionTile, tensor_cores: bool, *, shared: bool) -> list[Tile]:
    # A tile of one query cannot read a shared prompt for several sequences.
    alone = [] if shared else [ONE_QUERY, replace(ONE_QUERY, keys=16, warps=2)]
    if tensor_cores:
        together = [
            AttentionTile(16, 32, stages=4, registers=THREE_PROGRAMS),
            AttentionTile(16, 32, stages=7, registers=THREE_PROGRAMS),
            AttentionTile(16, 64, stages=4),
            AttentionTile(16, 16, warps=2, stages=4, registers=THREE_PROGRAMS, programs=16),
        ]
    else:
        together = [AttentionTile(4, 32), AttentionTile(4, 32, warps=8)] if shared else []
    return [*alone, *together, replace(default, programs=4), replace(default, programs=16)]


def _prefills(tensor_cores: bool) -> list[Tile]:
    if not tensor_cores:
        return [None, AttentionTile(16, 16, warps=8), AttentionTile(8, 32, warps=8)]
    return [
        AttentionTile(64, 32, stages=3),
        None,
        AttentionTile(128, 32, warps=8, stages=3),
        AttentionTile(64, 32, warps=8, stages=3),
        AttentionTile(32, 32, stages=3),
    ]


def _products(rows: int, tensor_cores: bool) -> list[Tile]:
    """Return the candidate tiles for a quantised matmul of up to `rows` rows.

    Neighbouring row counts share candidates, so tuning finds where one kind of tile overtakes
    another.
    """
    by_row = [ONE_ROW, replace(ONE_ROW, span=16, depth=512)] if rows <= 8 else []
    if tensor_cores:
        height = min(max(rows, 8), 128)
        wide = ProductTile(height, 128, 128, warps=8, programs=2 if height < 128 else 1)
        narrow = ProductTile(height, 64, 256 if height <= 32 else 128)
        tiles = [narrow, wide, replace(narrow, stages=5), replace(narrow, programs=6)]
    else:
        tiles = [ProductTile(height, 32, 128, stages=1) for height in (8, 16) if 2 < rows <= 128]
    return [None, *tiles, *by_row]
