"""`gptj convert`: any supported checkpoint to a stock Hugging Face GPT-J folder."""

from pathlib import Path
from typing import Annotated

import typer

from serve_app.settings.engine import Precision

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
) -> None:
    """Write a checkpoint as a Hugging Face GPT-J folder."""
    from serve_app.checkpoints.checkpoint import open_checkpoint
    from serve_app.checkpoints.export.writer import check_output, default_dtype, write_checkpoint
    from serve_app.checkpoints.formats.stored import dtype_name
    from serve_app.model.precision import torch_dtype

    check_output(out, overwrite, inputs=(source, config, tokenizer, lora))
    checkpoint = open_checkpoint(
        source, revision=revision, tokenizer=tokenizer, lora=lora, training_config=config
    )
    chosen = torch_dtype(dtype) if dtype else default_dtype(checkpoint)
    write_checkpoint(checkpoint, out, chosen, overwrite=overwrite)
    print(f"Wrote {out}: {checkpoint.config.parameters:,} parameters in {dtype_name(chosen)}")
