import time

from tests.support.engines import ask, drain, load_engine


def test_the_wait_for_a_grammar_counts_as_queueing(offline_folder, monkeypatch):
    engine = load_engine(offline_folder)
    engine.add(ask(engine, "a", max_tokens=2, structured_outputs={"regex": "b+"}))
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 100)
    last = drain(engine)[-1]
    assert 100 <= last.queue_seconds <= last.first_token_seconds
