from dataclasses import replace

import pytest
import torch

from serve_app.errors import SettingsError
from serve_app.model.batch import to_device
from serve_app.model.config import GPTJ_6B, check_fit
from serve_app.model.dummy_batches import Span, dummy_batch
from serve_app.model.gptj import GPTJ
from serve_app.model.kv import allocate_kv
from serve_app.model.parallel.layout import LEADER, RankLayout
from serve_app.model.parallel.sharding import shard_part
from serve_app.model.plain.backend import Backend
from serve_app.settings.engine import EngineSettings
from tests.support.gpu import SMALL, random_parts

CONFIG = replace(SMALL, width=128, heads=4, inner=128)
CPU = torch.device("cpu")


def layer_update(layer, shards):
    backend = Backend(CONFIG, CPU, torch.float32, shards=shards)
    host = dummy_batch([Span(0, 9)], 0)
    batch, hidden = to_device(host, CPU), torch.randn(9, 128, generator=torch.manual_seed(0))
    kv, plan = allocate_kv(backend, 1, 2), backend.plan(host, batch)
    return GPTJ(backend, [layer]).transform(hidden.clone(), kv, batch, plan) - hidden


@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("scheme", ["none", "int8", "int4"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_shards_sum_to_the_layer_and_leave_it_unchanged(shards, scheme, device):
    layer = random_parts(CONFIG, scheme=scheme, device=device)[1]
    shares = [shard_part(layer, CONFIG, shard, shards) for shard in range(shards)]
    total = sum(layer_update(share, shards) for share in shares)
    torch.testing.assert_close(total, layer_update(layer, 1))
    assert shares[0].expand.weight.untyped_storage().nbytes() * shards == layer.expand.weight.nbytes


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("stages", [1, 2, 3, 28])
def test_each_chain_of_stages_holds_every_layer_once_in_order(shards, stages):
    seats = [RankLayout(rank, shards, stages) for rank in range(shards * stages)]
    for layout in [layout for layout in seats if layout.upstream is None]:
        chain = [layout]
        while chain[-1].downstream is not None:
            chain.append(seats[chain[-1].downstream])
            assert chain[-1].upstream == chain[-2].rank
        assert {link.shard for link in chain} == {layout.shard}
        held = [part for link in chain for part in link.parts(GPTJ_6B)]
        assert held == list(range(30 if chain[-1].rank == LEADER else 29))
    sizes = [len(layout.layers(GPTJ_6B)) for layout in seats]
    assert max(sizes) - 1 <= sizes[LEADER] == min(sizes)


def test_a_split_that_cannot_work_says_what_would():
    with pytest.raises(SettingsError, match=r"tensor_parallel: 3 .* one of 1, 2, 4, 8, 16"):
        check_fit(GPTJ_6B, EngineSettings(tensor_parallel=3))
    with pytest.raises(SettingsError, match=r"pipeline_parallel: 29 .* 28 layers"):
        check_fit(GPTJ_6B, EngineSettings(pipeline_parallel=29))
    with pytest.raises(SettingsError, match=r"int4 needs multiples of 32, .* use int8"):
        check_fit(SMALL, EngineSettings(quantize="int4"))
