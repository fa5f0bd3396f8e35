"""`gptj convert`: writes any supported checkpoint as a stock GPT-J folder, or a quantised one."""

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from serve_app.errors import SettingsError, say
from serve_app.settings.engine import EngineSettings, Precision, ProblemType, RewardPosition
from serve_app.settings.resolve import choose_precision

if TYPE_CHECKING:
    from serve_app.checkpoints.checkpoint import Checkpoint
    from serve_app.model.weights import Part

Source = Annotated[str, typer.Argument(help="Hub id, folder, file, archive or URL.")]
Revision = Annotated[str | None, typer.Option(help="Branch, tag or commit of a hub model.")]
TrainingConfig = Annotated[
    str | None, typer.Option(help="The training JSON of a mesh-transformer-jax checkpoint.")
]


def convert(
    source: Source,
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    dtype: Annotated[
        Precision | None, typer.Option(help="Default: as stored, but float32 for Pythia.")
    ] = None,
    config: TrainingConfig = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="Hub id or folder of a tokenizer to use instead.")
    ] = None,
    lora: Annotated[str | None, typer.Option(help="A PEFT LoRA adapter to merge in.")] = None,
    revision: Revision = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model that is at OUT.")
    ] = False,
    quantize: Annotated[
        Literal["int4", "int8"] | None,
        typer.Option(help="Round the weights now. Only gptj-serve reads the result."),
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(help="Text to compensate int4's errors on. Default: the model writes some."),
    ] = None,
    prefix_lm: Annotated[
        bool | None, typer.Option(help="Record whether the model reads prompts bidirectionally.")
    ] = None,
    problem_type: Annotated[
        ProblemType | None, typer.Option(help="Record a classifier's kind of task.")
    ] = None,
    reward_position: Annotated[
        RewardPosition | None, typer.Option(help="Record where a reward model's score is read.")
    ] = None,
    sgpt_brackets: Annotated[
        bool | None, typer.Option(help="Record whether the model embeds with SGPT's brackets.")
    ] = None,
) -> None:
    """Write a checkpoint as a Hugging Face GPT-J folder, or quantised."""
    if calibration and quantize != "int4":
        raise SettingsError("--calibration is only for --quantize int4")
    from serve_app.checkpoints.checkpoint import open_checkpoint
    from serve_app.checkpoints.export.writer import check_output, default_dtype, write_checkpoint
    from serve_app.checkpoints.formats.stored import dtype_name
    from serve_app.checkpoints.undecided import decided
    from serve_app.model.precision import torch_dtype

    check_output(out, overwrite, inputs=(source, config, tokenizer, lora, calibration))
    checkpoint = open_checkpoint(
        source, revision=revision, tokenizer=tokenizer, lora=lora, training_config=config
    )
    facts = EngineSettings(
        prefix_lm=prefix_lm,
        problem_type=problem_type,
        reward_position=reward_position,
        sgpt_brackets=sgpt_brackets,
    )
    checkpoint = decided(checkpoint, facts)
    if quantize:
        settings = EngineSettings(
            model=source,
            device="cpu",
            dtype=dtype or "auto",
            quantize=quantize,
            generation_defaults=False,  # Sample calibration text from the whole distribution.
        )
        held_out = _quantise(checkpoint, settings, calibration, out, overwrite)
    else:
        chosen = torch_dtype(dtype) if dtype else default_dtype(checkpoint)
        write_checkpoint(checkpoint, out, chosen, overwrite=overwrite)
    form = quantize or dtype_name(chosen)
    print(f"Wrote {out}: {checkpoint.config.parameters:,} parameters in {form}", flush=True)
    if quantize:
        from serve_app.evaluation.rounding_loss import rounding_loss

        print(rounding_loss(checkpoint, out, settings, held_out))
        print("To measure it on your own text: gptj eval TEXT ORIGINAL CONVERTED")


def _quantise(
    checkpoint: "Checkpoint", settings: EngineSettings, text: str | None, out: Path, overwrite: bool
) -> list[list[int]]:
    """Write a quantised folder, and return the calibration texts that were held out, if any."""
    from serve_app.checkpoints.export.writer import write_quantised
    from serve_app.evaluation.calibration_text import from_file, self_written
    from serve_app.loading import prepare_checkpoint
    from serve_app.model.precision import torch_dtype

    rounded_already = checkpoint.weights.quantized == "int4"
    if text and rounded_already:
        raise SettingsError("--calibration: this checkpoint's 4-bit values are kept as they are")
    texts, held_out = from_file(text, checkpoint) if text else ([], [])

    def parts() -> Iterator["Part"]:
        """Calibrate and round lazily, so that nothing slow starts until the disk has been
        checked.
        """
        needs_text = settings.quantize == "int4" and not (texts or rounded_already)
        sample = texts
        if needs_text and checkpoint.config.has_lm_head:
            sample = self_written(checkpoint, settings)
        elif needs_text:
            say(
                "This model cannot generate calibration text. Give --calibration for more accuracy."
            )
        gc.collect()
        yield from prepare_checkpoint(checkpoint, settings, sample)[1]

    dtype = torch_dtype(choose_precision(settings, checkpoint.config.width))
    write_quantised(checkpoint, out, parts(), settings.quantize, dtype, overwrite=overwrite)
    return held_out
