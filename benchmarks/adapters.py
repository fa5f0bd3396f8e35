"""Measures the throughput cost of eight rank-16 LoRA adapters, both in use and unused."""

import json
import tempfile
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from benchmarks.harness.engine import TimedEngine, race
from benchmarks.workloads import WARM_UP, WORKLOADS, Prompts, Workload, argument_parser, print_table
from serve_app.checkpoints.layouts.gptj import shapes
from serve_app.model.config import ModelConfig

COUNT, RANK = 8, 16


def write_adapter(config: ModelConfig, folder: Path) -> None:
    tensors = {}
    for name, shape in shapes(config).items():
        if ".h." in name and len(shape) == 2:
            module = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, shape[1]) / 100
            tensors[f"{module}.lora_B.weight"] = torch.randn(shape[0], RANK) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="mixed")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    settings = {"speculate": 0, "kv_cache_tokens": 8192}
    base = TimedEngine(arguments.model, **settings)
    prompts = Prompts(arguments.text, base.engine.info.tokenizer_json)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(COUNT)]
        for folder in folders:
            write_adapter(base.engine.info.config, folder)
        engines = [base, TimedEngine(arguments.model, adapters=folders, **settings)]
        each = [{"adapter": folder.name} for folder in folders]
        race(engines, prompts.asks(Workload(WARM_UP.lengths[:1] * COUNT)), [[{}], each])

        def row(name: str, options: list[dict]) -> dict:
            workload = WORKLOADS[arguments.workload]
            shares = [
                race(engines, prompts.asks(workload), [[{}], options])[0]
                for _ in range(arguments.rounds)
            ]
            spread = f"{median(shares):.3f} ({min(shares):.3f} to {max(shares):.3f})"
            return {"Requests use": name, "Of the base's rate": spread}

        print_table([row("the eight in turn", each), row("no adapter", [{}])])


if __name__ == "__main__":
    main()
