from serve_app.serving.dispatch.shares import Shares


def fill(shares, key, limit=12):
    taken = 0
    while shares.has_room(key, 1, limit):
        shares.take(key, 1)
        taken += 1
    return taken


def test_a_key_alone_has_all_and_each_later_one_its_share_up_to_twice_the_limit():
    shares = Shares()
    assert [fill(shares, key) for key in "abcde"] == [12, 6, 4, 2, 0]
    shares.give_back("a", 12)
    assert [fill(shares, key) for key in "bad"] == [0, 3, 1]
