from dataclasses import replace

from serve_app.protocol.messages import Request
from serve_app.protocol.model_info import AdapterInfo
from serve_app.protocol.options import Options
from serve_app.serving.dispatch.router import Router

IDLE = {"a": 0, "b": 0, "c": 0}


def request(*pieces, **options):
    prompt = tuple(token for piece in pieces for token in [piece] * 64)
    return Request(id="", prompt=(*prompt, 1), options=Options(**options))


def test_a_short_prompt_goes_to_the_least_busy_and_so_does_any_without_prefix_routing():
    loads = {"a": 2, "b": 1, "c": 3}
    assert Router(True).choose(request(), loads) == "b"
    assert {Router(False).choose(request(n), loads) for n in range(20)} == {"b"}


def test_the_longest_known_prefix_decides():
    router = Router(True)
    router.choose(request(1, 2), {"a": 0})
    router.choose(request(1, 3), {"b": 0})
    assert [router.choose(request(1, n, 9), IDLE) for n in (2, 3)] == ["a", "b"]


def test_a_home_is_left_once_it_is_a_quarter_and_four_requests_busier():
    router = Router(True)
    router.choose(request(1), {"a": 0})
    assert router.choose(request(1), {"a": 14, "b": 8}) == "a"
    assert router.choose(request(1), {"a": 15, "b": 8}) == "b"
    assert router.choose(request(1), {"a": 0, "b": 0}) == "b"


def test_a_soft_prompt_makes_it_another_prefix():
    router = Router(True)
    router.choose(request(1, soft_prompt="x"), {"a": 0})
    router.choose(request(1), {"b": 0})
    assert router.choose(request(1, soft_prompt="x"), IDLE) == "a"


def test_each_key_has_prefixes_of_its_own_but_shares_adapters():
    router = Router(True)
    first, second = (replace(request(1), key_id=name) for name in ("first", "second"))
    router.choose(first, {"a": 0})
    router.choose(second, {"b": 0})
    assert [router.choose(one, IDLE) for one in (first, second)] == ["a", "b"]
    adapter = AdapterInfo(name="x", version="c3")
    router.choose(replace(first, adapter=adapter), {"c": 0})
    assert router.choose(replace(second, adapter=adapter), IDLE) == "c"


def test_two_ingresses_agree_on_new_prefixes_and_spread_them():
    one, other = Router(True), Router(True)
    homes = [one.choose(request(n), IDLE) for n in range(90)]
    assert homes == [other.choose(request(n), dict(reversed(IDLE.items()))) for n in range(90)]
    assert all(homes.count(name) > 15 for name in IDLE)


def test_an_adapter_keeps_to_its_replica_and_has_prefixes_of_its_own():
    def adapted(version, *pieces):
        return replace(request(*pieces), adapter=AdapterInfo(name="x", version=version))

    for router in (Router(True), Router(False)):
        router.choose(request(1), {"a": 0})
        router.choose(adapted("b1", 1), {"b": 0})
        router.choose(adapted("c2", 1), {"c": 0})
        asked = [adapted("b1"), adapted("b1", 1), adapted("c2", 1), adapted("c2", 7)]
        assert [router.choose(one, IDLE) for one in asked] == ["b", "b", "c", "c"]
        assert router.choose(adapted("b1"), {"a": 0, "b": 9}) == "a"
