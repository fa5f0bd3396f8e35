"""Compares each feature with the best way to do the same without this package, in float32.

python -m benchmarks.features --model gptj-160m --text lambada_test.jsonl
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import transformers

from benchmarks.features.files import Files
from benchmarks.features.loads import FEATURES
from benchmarks.features.results import Result, announce, report
from benchmarks.features.starts import STARTS, time_start
from benchmarks.features.turns import time_features
from benchmarks.harness.onednn import add_onednn_flag, use_onednn
from benchmarks.workloads import argument_parser
from serve_app import LLM


def _results(args, folder: Path) -> Iterator[Result]:
    if names := [name for name in FEATURES if name in args.only]:
        files = Files(args.model, folder)
        yield from time_features(files, args.text, names, args.sizes, args.interfaces, args.scale)
    starts = [name for name in STARTS if name in args.only]
    for size in args.sizes if starts else ():
        model = args.model if size == "small" else args.large_model
        # This downloads the model, reads its files into the page cache and compiles our kernels.
        LLM(model, device="cpu", dtype="float32").close()
        for name in starts:
            yield from time_start(name, size, model, args.interfaces)


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__.splitlines()[0])
    for flag, choices in {
        "--only": [*FEATURES, *STARTS],
        "--interfaces": ["LLM", "HTTP", "batch"],
        "--sizes": ["small", "large"],
    }.items():
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    parser.add_argument(
        "--scale", type=float, default=1, help="multiplies each load's rows and its lengths"
    )
    parser.add_argument(
        "--large-model",
        default="EleutherAI/pythia-410m",
        help="the large input of first-answer and convert, whose small one is --model",
    )
    add_onednn_flag(parser)
    args = parser.parse_args(arguments)
    if args.onednn:
        use_onednn()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        report(list(map(announce, _results(args, Path(folder)))))


if __name__ == "__main__":
    main()
