from collections import defaultdict
from contextlib import ExitStack

import pytest

from serve_app.errors import OverloadedError
from serve_app.protocol.messages import Request
from serve_app.protocol.options import Options
from serve_app.serving.dispatch.fairness import Admission

LIMIT = 12


class Keys:
    """Holds each key's admitted calls open until `finish`."""

    def __init__(self):
        self.admission, self.calls = Admission(), defaultdict(ExitStack)

    def send(self, key, prompts=1):
        requests = [Request(id="", prompt=(1,), options=Options(), key_id=key)] * prompts
        try:
            self.calls[key].enter_context(self.admission.admit(requests, LIMIT))
        except OverloadedError:
            return False
        return True

    def fill(self, key):
        return next(taken for taken in range(100) if not self.send(key))

    def finish(self, key):
        self.calls[key].close()


@pytest.fixture
def keys():
    return Keys()


def test_a_key_alone_has_all_and_each_later_one_its_share_up_to_twice_the_limit(keys):
    assert [keys.fill(key) for key in "abcde"] == [12, 6, 4, 2, 1]
    keys.finish("a")
    assert keys.admission.prompts_in_flight == 13
    assert [keys.fill(key) for key in "bad"] == [0, 2, 0]


def test_a_key_that_holds_nothing_gets_one_call_in_whatever_its_size(keys):
    assert [keys.fill(key) for key in "ab"] == [12, 6]
    assert keys.send("c", 1000)
    assert not any(keys.send(key) for key in "abc")
    assert keys.send("d", 256)
