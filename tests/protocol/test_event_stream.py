import pytest
from openai._streaming import SSEDecoder

from serve_app.protocol.event_stream import EventParser

STREAM = (
    ': ping\n\ndata: {"text": "東京\u2028😀"}\n\nevent: message\nid: 7\ndata:{"a":\ndata: 1}\n\n'
    'data: [DONE]\n\ndata: {"cut": "short"}\n'
)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_every_split_of_a_stream_gives_the_events_that_openais_library_reads(line_end):
    data = STREAM.replace("\n", line_end).encode()
    read = SSEDecoder().iter_bytes(iter([data]))
    wanted = [event.json() for event in read if event.data != "[DONE]"]
    assert len(wanted) == 2
    for size in range(1, len(data) + 1):
        parser, chunks = EventParser(), (data[n : n + size] for n in range(0, len(data), size))
        assert [event for chunk in chunks for event in parser.feed(chunk)] == wanted
