"""The decode kernel's work list, against the keys that plain attention reads."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.model.dummy_batches import Span, dummy_batch
from serve_app.model.gpu.tiles import COUNT, END, FIRST, OF_SINKS, PART, ROW, TileCutter
from serve_app.model.gpu.tuning import Tuning, tuning_for
from serve_app.model.plain.attention import plan_attention

H100 = tuning_for((9, 0), torch.float16)
TUNINGS = [H100, tuning_for((7, 5), torch.float16), Tuning()]


@st.composite
def spans(draw):
    cached = draw(st.integers(0, 700))
    window, branches = draw(st.sampled_from([0, 0, 16, 100])), draw(st.sampled_from([1, 2, 5, 18]))
    prefix = draw(st.integers(0, cached)) if branches > 1 and not window else 0
    return Span(cached, draw(st.sampled_from([1, 1, 3, 20])), window, 0, branches, prefix)


@settings(max_examples=60)
@given(
    st.lists(spans(), min_size=1, max_size=4),
    st.sampled_from(TUNINGS),
    st.sampled_from([0, 3, 132]),
    st.sampled_from([0, 4, 16]),
    st.booleans(),
)
def test_each_row_reads_each_of_its_keys_once(step, tuning, processors, sinks, prompts_apart):
    batch, cutter = dummy_batch(step, sinks), TileCutter(tuning, processors, 2, sinks)
    tiles = cutter.cut(batch, prompts_apart=prompts_apart)
    read, parts = {}, []
    for tile in tiles.decode:
        for row in range(tile[ROW], tile[ROW] + tile[COUNT]):
            read.setdefault(row, []).extend(
                (key, tile[OF_SINKS]) for key in range(tile[FIRST], tile[END])
            )
            assert tile[PART] < tiles.merges[row, 1]
            parts.append(tiles.merges[row, 0] + tile[PART])
    assert sorted(parts) == list(range(tiles.merges[:, 1].sum()))

    for index, view in enumerate(plan_attention(batch, sinks, torch.device("cpu"))):
        window = batch.windows[index]
        for place, row in enumerate(range(view.rows.start, view.rows.stop)):
            if index in tiles.prompts:
                assert row not in read
                continue
            position = batch.positions[row]
            seen = [
                k for k in range(position + 1) if not window or k > position - window or k < sinks
            ]
            assert len(seen) == (
                len(view.blocks) if view.unseen is None else (~view.unseen[place]).sum()
            )
            assert sorted(read[row]) == [(key, bool(window) and key < sinks) for key in seen]

    # A graph's buffers have this much room.
    rows, spare = len(batch.tokens), cutter.spare_tiles(len(batch.tokens), tiles.shared)
    queries = cutter.decode_tile(tiles.shared).queries
    assert len(tiles.decode) <= 2 * rows + spare and len(parts) <= 2 * rows + spare * queries
    assert (tiles.decode[:, COUNT] <= queries).all()


@pytest.mark.parametrize("rows", [1, 17, 64, 1024])
def test_a_long_history_is_split_at_every_batch_size_and_starts_first(rows):
    batch = dummy_batch([*[Span(40, 1)] * (rows - 1), Span(2047, 1)], 4)
    tiles = TileCutter(H100, 132, 16, 4).cut(batch, prompts_apart=False)
    lengths = tiles.decode[:, END] - tiles.decode[:, FIRST]
    assert tiles.merges[-1, 1] >= 3 and tiles.decode[0, ROW] == rows - 1
    assert (np.diff(lengths) <= 0).all()


def test_a_full_batch_of_even_histories_is_not_split():
    tiles = TileCutter(H100, 132, 16, 4).cut(
        dummy_batch([Span(190, 1)] * 256, 4), prompts_apart=False
    )
    assert len(tiles.decode) == 256
