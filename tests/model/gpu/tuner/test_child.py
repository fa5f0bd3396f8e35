import time
from contextlib import closing

import psutil
import pytest

from serve_app.errors import SettingsError
from serve_app.model.gpu.tuner.child import CallFailed, Child, TooSlow
from tests.support.hosted import Troubled

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_a_child_outlives_an_error_and_is_replaced_after_a_fault_a_crash_or_a_hang():
    with closing(Child(Troubled)) as child:

        def call(*arguments, seconds=120):
            return child.call(*arguments, deadline=time.monotonic() + seconds)

        pids = [call("pid")]
        with pytest.raises(CallFailed, match=r"^RuntimeError: an illegal memory access$"):
            call("fail", False)
        with pytest.raises(SettingsError, match="no bfloat16"):
            call("refuse")
        assert call("pid") == pids[0]

        with pytest.raises(CallFailed, match="illegal memory"):
            call("fail", True)
        pids.append(call("pid"))
        with pytest.raises(CallFailed, match="status 7"):
            call("crash")
        pids.append(call("pid"))
        with pytest.raises(TooSlow):
            call("hang", seconds=0.2)
    assert len(set(pids)) == 3 and not any(map(psutil.pid_exists, pids))
