"""Run `gptj tune`, and then check `LLM` against transformers under concurrent calls. Needs no Ray.

    python -m benchmarks.gpu_tuned

transformers writes a GPT-J-6B with random weights to a temporary folder, which takes 12 GB, and
gives the greedy tokens to expect. The tuning is kept, and also suits the real GPT-J-6B in float16.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.harness.gpu_run import add_tiny_flag, failing_on_fallbacks
from benchmarks.harness.random_gptj import Transformers, model_info, random_prompts, release_memory
from serve_app import LLM
from serve_app.errors import GptjError

PROMPTS = (1, 5, 17, 40, 130, 300, 700, 1500)
NEW_TOKENS = 16
TIE = 0.05
"""Logits this close may swap order in float16, after which the two texts diverge."""


def save_with_expectations(info, folder, prompts):
    """Save the model in `folder`.

    Return transformers' logits at each greedy step of each prompt.
    """
    model = Transformers(info).model
    model.config.eos_token_id = info.config.eos_token_id
    model.save_pretrained(folder, state_dict={n: t.cpu() for n, t in model.state_dict().items()})
    Path(folder, "tokenizer.json").write_text(info.tokenizer_json)
    expected = []
    for prompt in prompts:
        text, steps = list(prompt), []
        for _ in range(NEW_TOKENS):
            steps.append(
                model(torch.tensor([text], device=info.device)).logits[0, -1].float().cpu()
            )
            text.append(int(steps[-1].argmax()))
        expected.append(steps)
    return expected


def agreeing_tokens(tokens, steps):
    """Return how many leading tokens match transformers'. Raise if a mismatch is not a tie."""
    for count, (token, logits) in enumerate(zip(tokens, steps, strict=True)):
        if token != logits.argmax():
            if logits.max() - logits[token] > TIE:
                raise GptjError(
                    f"token {count} is {token}, not transformers' {int(logits.argmax())}"
                )
            return count
    return len(tokens)


def run(options):
    info = model_info(options.tiny, device="cuda", dtype="float16")
    torch.manual_seed(0)
    prompts = random_prompts(info.config, PROMPTS)
    with tempfile.TemporaryDirectory() as folder:
        expected = save_with_expectations(info, folder, prompts)
        release_memory()
        tune = ["tune", "--model", folder, "--dtype", "float16", "--seconds", options.seconds]
        if subprocess.run([sys.executable, "-m", "serve_app", *tune]).returncode:
            raise GptjError("gptj tune failed")
        llm = LLM(folder, device="cuda", dtype="float16")
        print(path := llm._engine.describe(), flush=True)
        if "tuned for this GPU" not in path or "CUDA graphs" not in path:
            raise GptjError("the start did not use the tuning and CUDA graphs")

        def generate(prompt):
            given = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
            return llm.generate(prompt, **given)[0].token_ids

        with ThreadPoolExecutor(len(prompts)) as pool:
            same = sum(map(agreeing_tokens, pool.map(generate, prompts), expected))
    total = NEW_TOKENS * len(prompts)
    print(f"{same} of {total} tokens are transformers' own, and any others follow a tie")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", default="180", help="the time limit of gptj tune")
    add_tiny_flag(parser)
    options = parser.parse_args(arguments)
    with failing_on_fallbacks("cuda"):
        run(options)


if __name__ == "__main__":
    main()
