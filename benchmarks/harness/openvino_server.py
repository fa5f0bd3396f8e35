"""Serves OpenVINO GenAI's continuous batching through a minimal HTTP front, for benchmarks.

In OpenVINO's environment: python -m benchmarks.harness.openvino_server FOLDER KV_TOKENS PORT
"""

import sys
from itertools import count
from queue import Queue

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.harness.peer_http import answer, serve

STEP_TOKENS = 1024
BLOCK_TOKENS = 32


def generation_config(body: dict):
    config = genai.GenerationConfig()
    config.max_new_tokens = config.min_new_tokens = body["max_tokens"]
    config.ignore_eos = True
    config.num_beams = body.get("num_beams", 1)
    return config


def work(pipeline, queue: Queue) -> None:
    """Step the pipeline for ever. Replies are not streamed, which spares OpenVINO that cost."""
    running, numbers = {}, count()
    while True:
        while not (running and queue.empty()):
            body, future = queue.get()
            prompt = openvino.Tensor(np.array([body["prompt"]], np.int64))
            running[future] = pipeline.add_request(next(numbers), prompt, generation_config(body))
        pipeline.step()
        for future, handle in list(running.items()):
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                tokens = list(handle.read_all()[0].generated_ids)
                answer(future, tokens)
                del running[future]


def main(folder: str, kv_tokens: str, port: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = STEP_TOKENS
    scheduler.num_kv_blocks = int(kv_tokens) // BLOCK_TOKENS
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
    work(pipeline, serve(int(port)))


if __name__ == "__main__":
    main(*sys.argv[1:])
