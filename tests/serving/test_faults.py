"""Two replicas under `gptj serve` that are overloaded, killed, crashed, stalled and frozen."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest
import requests

from benchmarks.harness.server import running_server, wait_for
from tests.serving import faults
from tests.serving.calls import Stream, assert_a_stalled_reader_is_cut_off, complete, post

pytestmark = pytest.mark.ray

MAX_QUEUE = 8
WORDS = {
    "type": "object",
    "properties": {
        "words": {"type": "array", "items": {"enum": ["a", "é"]}, "minItems": 50, "maxItems": 50}
    },
    "required": ["words"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def deployment(tiny_folder):
    env = faults.ENV | {
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": faults.RUNTIME_ENV}),
        "KILL_FIRST_CONVERSION": "1",
    }
    with running_server(
        launcher="gptj",
        env=env,
        model=tiny_folder,
        dtype="float32",
        pack_weights=False,
        kv_cache_tokens=16384,
        min_replicas=2,
        max_replicas=2,
        max_queue=MAX_QUEUE,
        max_resumes=2,
        stall_timeout=6,
        reader_timeout=1,
    ) as server:
        yield server


@pytest.fixture
def server(deployment):
    wait_for(lambda: len(deployment.ready_replicas()) == 2, "two replicas")
    wait_for(deployment.healthy, "health")
    return deployment


def test_the_start_survived_the_death_of_the_conversion_worker(server, tiny_folder):
    from serve_app import LLM

    assert len(re.findall("Preparing .*: 0/4 parts", server.log())) == 2
    [expected] = LLM(tiny_folder, dtype="float32").generate("Hello", max_tokens=8, seed=3)
    assert complete(server, "Hello", max_tokens=8, seed=3)[0][0] == expected.text


def shared_memory(process):
    """Map each smaps field to its total bytes in the process's mappings of the object store."""
    sizes = {}
    for region in re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{process.pid}/smaps").read_text()):
        if "plasma" in region.partition("\n")[0]:
            for name, size in re.findall(r"(\w+): +(\d+) kB", region):
                sizes[name] = sizes.get(name, 0) + 1024 * int(size)
    return sizes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_unpacked_replicas_compute_from_one_copy_of_the_weights(server):
    head, replicas = 50400 * 64 * 4, server.replicas()
    for replica in replicas:
        # Loading touches the shared pages too, so clear their referenced bits.
        Path(f"/proc/{replica.pid}/clear_refs").write_text("1")
    for stream in [Stream(server, max_tokens=60) for _ in range(6)]:
        stream.finish()
    sizes = [shared_memory(replica) for replica in replicas]
    assert all(size["Referenced"] > 0.9 * head and size["Rss"] > head for size in sizes)
    assert sum(size["Pss"] for size in sizes) < 0.6 * sum(size["Rss"] for size in sizes)


def test_a_prefix_goes_to_the_replica_that_has_it_unless_that_is_busier(server):
    def cached(reply):
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    documents = [[1000 + n] * 128 for n in range(6)]
    for question in range(3):
        hits = [cached(post(server, [*text, question], max_tokens=1)) for text in documents]
        assert hits == [128 if question else 0] * 6

    # The first requests fill the replica that has the prefix, so later ones go to the other.
    options = {"max_tokens": 1500}
    crowd = [
        Stream(server, [*documents[0], n], headers={"x-request-id": f"crowd{n}"}, **options)
        for n in range(MAX_QUEUE)
    ]

    def both_at_work():
        page = server.metrics_page()
        running = re.findall(r"^ray_gptj_running\{.*\} (\S+)", page, re.MULTILINE)
        return sum(float(count) > 0 for count in running) == 2

    wait_for(both_at_work, "the crowd to spill over", timeout=25, pause=1)
    for stream in crowd:
        stream.reply.close()
    wait_for(lambda: server.log().count("499 id=crowd") == MAX_QUEUE, "the hang-ups")


def test_ten_times_the_capacity_gets_429_and_the_accepted_finish(server):
    capacity = 2 * MAX_QUEUE
    front = server.processes(":Ingress")

    def attempt(number):
        reply = post(server, max_tokens=100, stream=number % 2 == 0)
        if reply.status_code == 429:
            assert int(reply.headers["Retry-After"]) >= 1
            assert "full" in reply.json()["error"]["message"]
        elif number % 2 == 0:
            assert len(Stream(server, reply=reply).finish()[0][1]) == 100
        else:
            assert reply.json()["usage"]["completion_tokens"] == 100
        return reply.status_code

    memory = []
    for _ in range(2):
        with ThreadPoolExecutor(10 * capacity) as pool:
            statuses = list(pool.map(attempt, range(10 * capacity)))
        assert statuses.count(200) >= capacity
        assert statuses.count(429) >= capacity
        memory.append(sum(process.memory_info().rss for process in front))
    assert memory[1] - memory[0] < 20e6
    wait_for(lambda: server.metrics().get("rejections_total"), "the metric", pause=1)


def test_a_client_that_stops_reading_is_cut_off(server):
    assert_a_stalled_reader_is_cut_off(server)


def test_streams_resume_exactly_when_every_replica_and_the_weights_owner_are_killed(server):
    cases = [
        {"temperature": 0},
        {"seed": 1, "n": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"seed": 2, "prompt": ["One", "Two"], "stop": "never said"},
        {"seed": 3, "n": 2, "max_tokens": 400, "structured_outputs": {"json": WORDS}},
    ]
    cases = [{"max_tokens": 150} | case for case in cases]
    with ThreadPoolExecutor() as pool:
        [owner] = server.processes("ray::WeightOwner")
        owner.kill()
        expected = list(pool.map(lambda case: complete(server, **case), cases))

        victims = server.replicas()
        unary = pool.submit(complete, server, **cases[1])
        unseeded = Stream(server, max_tokens=150)
        streams = [Stream(server, **case) for case in cases]
        for victim in victims:
            victim.kill()
        wait_for(lambda: not server.healthy(), "/health to fail")
        assert [stream.finish() for stream in streams] == expected
        assert unary.result() == expected[1]
    for text, _ in expected[3]:
        jsonschema.validate(json.loads(text), WORDS)
    [(text, tokens)] = unseeded.finish()
    decoded = requests.post(f"{server.url}/detokenize", json={"tokens": tokens}, timeout=60)
    assert (len(tokens), text) == (150, decoded.json()["prompt"])
    wait_for(lambda: server.metrics().get("resumes_total", 0) >= 4, "the metric", pause=1)
    assert len(re.findall("Preparing .*: 4/4", server.log())) == 2, (
        "at the start, and by the new owner"
    )


@pytest.mark.parametrize(("seed", "cause"), [(faults.CRASH, "died"), (faults.STALL, "stalled")])
def test_a_replica_whose_engine_dies_or_stalls_is_replaced(server, seed, cause):
    before = set(server.replicas())
    interrupted = Stream(server, max_tokens=30, seed=seed).finish()
    assert interrupted == complete(server, max_tokens=30, seed=seed)
    wait_for(lambda: f"is resumed: the engine {cause}" in server.log(), "the log line")
    wait_for(lambda: len(before & set(server.replicas())) == 1, "the replica to be removed")
    wait_for(lambda: "failed health check" in server.log().lower(), "the health check")


def test_a_poisonous_request_is_given_up_and_takes_no_other_with_it(server):
    starts, before = server.log().count("Replica ready"), set(server.replicas())
    with ThreadPoolExecutor() as pool:
        expected = complete(server, max_tokens=60, seed=5)
        bystanders = [pool.submit(complete, server, max_tokens=60, seed=5) for _ in range(4)]
        poison = post(server, max_tokens=30, seed=faults.POISON)
        assert poison.status_code == 503
        assert "lost its replica 3 time(s)" in poison.json()["error"]["message"]
        assert [bystander.result() for bystander in bystanders] == [expected] * 4
    assert complete(server, max_tokens=60, seed=5) == expected
    assert server.log().count("Replica ready") - starts <= 3
    assert before & set(server.replicas()), "one replica stood throughout"


def test_frozen_replicas_are_noticed_and_replaced_and_their_requests_resume(server):
    expected, frozen = complete(server, max_tokens=150, seed=4), server.replicas()
    stream, resumes = Stream(server, max_tokens=150, seed=4), server.log().count("is resumed")
    for replica in frozen:
        replica.suspend()
    wait_for(lambda: not server.healthy(), "/health to fail", timeout=30)
    assert stream.finish() == expected
    # The ingress and Serve have the same timeout, so either may give up on the replicas first.
    wait_for(lambda: server.log().count("is resumed") > resumes, "the log line")
    wait_for(lambda: not set(frozen) & set(server.replicas()), "the processes to end")
