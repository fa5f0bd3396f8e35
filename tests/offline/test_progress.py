import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

from serve_app.offline.answering.results import Result
from serve_app.offline.progress import Progress
from serve_app.offline.resuming.journal import Counts
from serve_app.offline.settings import JobSettings


def scalars(folder):
    """An event file frames each message with its length and two checksums."""
    (data,) = (path.read_bytes() for path in folder.iterdir())
    found = {}
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    return found


def test_rates_leave_out_loading_and_earlier_runs(tmp_path):
    settings = JobSettings(text="", batch_size=10, log_steps=2, tensorboard=str(tmp_path))
    clock, lines = iter([0, 120, 140, 160, 165]), []
    counts = Counts(rows=75, finished=20, failed=0)
    with Progress(settings, counts, lines.append, lambda: next(clock)) as progress:
        for rows, ready in [(10, 20), (10, 40), (30, 60), (5, 65)]:
            progress.add([Result(0, [{}], prompt_tokens=13, new_tokens=26)] * rows, ready)
    assert lines == [
        "Step 4: 40 of 75 rows, 0.50 rows/s now, 0.50 overall",
        "Step 7: 70 of 75 rows, 1.50 rows/s now, 0.83 overall",
        "Step 8: 75 of 75 rows, 1.40 rows/s now, 0.85 overall",
    ]
    assert progress.summary() == (
        "Ran 55 rows in 65.00 s: 0.85 requests/s, 22.00 new tokens/s, 11.00 prompt tokens/s."
    )
    written = scalars(tmp_path)
    assert written["current/requests_per_second", 7] == pytest.approx(1.5)
    assert written["overall/new_tokens_per_second", 8] == pytest.approx(22)
