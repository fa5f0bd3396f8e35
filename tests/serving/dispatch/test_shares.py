from serve_app.serving.dispatch.shares import Shares


def fill(shares, key, limit=12):
    taken = 0
    while shares.has_room(key, 1, limit):
        shares.take(key, 1)
        taken += 1
    return taken


def test_a_key_alone_has_all_and_each_later_one_its_share_up_to_twice_the_limit():
    shares = Shares()
    assert [fill(shares, key) for key in "abcde"] == [12, 6, 4, 2, 1]
    shares.give_back("a", 12)
    assert [fill(shares, key) for key in "bad"] == [0, 2, 0]


def test_a_key_that_holds_nothing_gets_one_call_in_whatever_its_size():
    shares = Shares()
    assert [fill(shares, key) for key in "ab"] == [12, 6]
    assert shares.has_room("c", 1000, 12)
    shares.take("c", 1000)
    assert not any(shares.has_room(key, 1, 12) for key in "abc")
    assert shares.has_room("d", 256, 12)
