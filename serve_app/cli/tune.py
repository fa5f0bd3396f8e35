"""`gptj tune`, which times the GPU kernels' tile sizes and saves the fastest."""

import time
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serve_app.cli.flags import with_flags
from serve_app.cli.tables import table
from serve_app.errors import GptjError, SettingsError, say
from serve_app.settings.engine import EngineSettings
from serve_app.settings.load import load_group
from serve_app.settings.resolve import choose_precision, resolve

if TYPE_CHECKING:
    from serve_app.model.gpu.tuner.search import Search
    from serve_app.model.gpu.tuner.trials import Trials
    from serve_app.model.gpu.tuning import Slot, Tile

_FLAGS = {
    "model",
    "revision",
    "training_config",
    "dtype",
    "quantize",
    "kv_dtype",
    "tensor_parallel",
}
_SECONDS_TO_FINISH = 3
"""The part of --seconds reserved for starting Python, saving and ending the child process."""
_KERNELS = {"decode": "Decode", "shared": "Decode, shared prompt", "prefill": "Prefill"}


@with_flags(EngineSettings, skip=EngineSettings.model_fields.keys() - _FLAGS)
def tune(
    seconds: Annotated[int, typer.Option(min=10, help="The time limit for tuning.")] = 180,
    **given: Any,
) -> None:
    """Find the fastest kernel tile sizes for this GPU. Pass the settings you will serve with."""
    deadline = time.monotonic() + seconds - _SECONDS_TO_FINISH
    settings = resolve(load_group(EngineSettings, given), gpu=True)
    if settings.device == "cpu":
        raise SettingsError("device: only a GPU can be tuned")
    if find_spec("triton") is None:
        raise SettingsError("Triton is not installed, so there are no kernels to tune")

    from serve_app.checkpoints.sources.progress import ProgressBar
    from serve_app.model.gpu.tuner.child import CallFailed, Child
    from serve_app.model.gpu.tuner.search import Search
    from serve_app.model.gpu.tuning_cache import save_tuning

    with closing(Child(_trials_for(settings))) as child:
        try:
            lineup = child.call("lineup", deadline=deadline)
        except CallFailed as failure:
            raise GptjError(f"The GPU could not be set up: {failure}") from None
        search = Search(
            lineup, lambda slot, tile, by: child.call("run", slot, tile, deadline=by), deadline
        )
        total = len(search.trials())
        bar = {"desc": f"Tuning the {lineup.gpu_name}", "unit": " candidates", "unit_scale": False}
        tried = sum(1 for _ in ProgressBar(iterable=search.run(), total=total, **bar))
    for slot, tile, cause in search.failures:
        say(f"Passed over for {_kernel(slot)}: {_described(slot, tile)} ({cause})")
    if not search.choices:
        raise GptjError("No kernel could be timed, so nothing was saved. Try a larger --seconds")
    print(_report(search))
    if tried < total:
        print(f"\nTime ran out after {tried} of {total} candidates. --seconds allows more.")
    try:
        save_tuning(lineup.path, search.tuning())
    except OSError as error:
        raise GptjError(f"The tuning could not be saved: {error}. Set XDG_CACHE_HOME") from None
    print(f"\nSaved in {lineup.path}. The next start with these settings uses it.")


def _trials_for(settings: EngineSettings) -> "partial[Trials]":
    """Return a factory of the trials for this model. It reads the model's shape, but no weights."""
    from serve_app.checkpoints.summary import summarise
    from serve_app.checkpoints.survey import stored_quantization
    from serve_app.model.config import check_fit
    from serve_app.model.gpu.tuner.trials import Trials
    from serve_app.model.precision import torch_dtype

    summary = summarise(str(settings.model), settings.revision, settings.training_config)
    if settings.quantize == "none" and not settings.lora:
        settings = settings.but(quantize=summary.quantized or stored_quantization(settings))
    check_fit(summary.config, settings)
    dtype = torch_dtype(choose_precision(settings, summary.config.width))
    return partial(Trials, summary.config, dtype, settings)


def _report(search: "Search") -> str:
    rows = [["Kernel", "Workload", "Before, µs", "After, µs", "Speed-up", "Chosen"]]
    for slot, choice in search.choices.items():
        is_default = choice.tile == search.lineup.defaults.tile(slot)
        chosen = "the default" if is_default else _described(slot, choice.tile)
        for workload, rounds in choice.times.items():
            before, after = (1e6 * median(column) for column in zip(*rounds, strict=True))
            figures = [f"{before:,.1f}", f"{after:,.1f}", f"{before / after:.2f}"]
            rows.append([_kernel(slot), workload, *figures, chosen])
    return table(rows)


def _kernel(slot: "Slot") -> str:
    return f"Products up to {slot}" if isinstance(slot, int) else _KERNELS[slot]


def _described(slot: "Slot", tile: "Tile") -> str:
    if tile is None:
        return "torch's attention" if slot == "prefill" else "restored weights in cuBLAS"
    return " ".join(f"{name}={value}" for name, value in vars(tile).items() if value)
