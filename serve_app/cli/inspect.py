"""`gptj inspect`: prints a checkpoint's layout and shape, and which GPUs it fits."""

from serve_app.cli.convert import Revision, Source, TrainingConfig


def inspect(source: Source, config: TrainingConfig = None, revision: Revision = None) -> None:
    """Show a checkpoint's layout, shape and memory needs, without loading its weights."""
    from serve_app.checkpoints.summary import GPU_SIZES_GB, WORKING_BYTES, footprints, summarise

    summary = summarise(source, revision, config)
    shape = summary.config
    facts = {
        "Layout": summary.layout,
        "Shape": f"{shape.layers} layers, width {shape.width}, {shape.heads} heads of "
        f"{shape.head_size}, rotary {shape.rotary_dim}, MLP {shape.inner}",
        "Vocabulary": shape.vocab_size,
        "Context": shape.context,
        "Parameters": f"{shape.parameters:,}",
        "Stored as": summary.dtype,
        "Checked": "every tensor's name and shape"
        if summary.checked
        else "config.json only: the weights have not been downloaded",
    }
    if summary.prefix_lm:
        facts["Prompts"] = "read in both directions, as its stored masks say"
    for name, value in facts.items():
        print(f"{name:<12}{value}")
    print()
    _print_row("Precision", "Weights", "KV/sequence", *(f"{size} GB GPU" for size in GPU_SIZES_GB))
    for need in footprints(shape):
        sizes = (f"{size / 1e9:.2f} GB" for size in (need.weight_bytes, need.sequence_bytes))
        counts = (need.sequences(size) for size in GPU_SIZES_GB)
        _print_row(need.precision, *sizes, *("too big" if n is None else str(n) for n in counts))
    print(
        f"\nUnder each GPU: sequences of {shape.context} tokens that fit at once, "
        f"leaving {WORKING_BYTES / 1e9} GB to work in."
    )


def _print_row(first: str, *cells: str) -> None:
    print(f"{first:<14}" + "".join(f"{cell:>12}" for cell in cells))
