"""Scores LAMBADA with lm-evaluation-harness, through a real `serve run`.

The model must be in the Hugging Face cache. Unknown arguments are passed to `lm_eval`.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import yaml

from benchmarks.harness.server import running_server


def task(passages: Path) -> dict:
    """Return the harness's `lambada_openai` task, changed to read a local file."""
    return {
        "task": "lambada_local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(passages.resolve())}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.rsplit(' ', 1)[0]}}",
        "doc_to_target": "{{' ' + text.rsplit(' ', 1)[1]}}",
        "metric_list": [
            {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False},
            {"metric": "acc", "aggregation": "mean", "higher_is_better": True},
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("passages", type=Path, help="lambada_test.jsonl")
    parser.add_argument("--model", default="EleutherAI/pythia-410m")
    parser.add_argument("--lm-eval", default="lm_eval", help="the harness's command")
    args, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as tasks, running_server(model=args.model) as server:
        Path(tasks, "lambada_local.yaml").write_text(yaml.safe_dump(task(args.passages)))
        print(*(line for line in server.log().splitlines() if "Serving " in line), flush=True)
        client = f"model={args.model},base_url={server.url}/v1/completions,timeout=3600"
        subprocess.run(
            [
                args.lm_eval,
                *("--model", "local-completions"),
                *("--model_args", f"{client},tokenizer_backend=remote"),
                *("--tasks", "lambada_local", "--include_path", tasks, "--batch_size", "32"),
                *others,
            ],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"},
            check=True,
        )


if __name__ == "__main__":
    main()
