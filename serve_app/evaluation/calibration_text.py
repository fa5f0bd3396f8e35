"""The calibration tokens with which `gptj convert` compensates int4's rounding errors."""

from collections.abc import Iterator
from itertools import islice

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.errors import GenerationError, say
from serve_app.loading import build_engine, prepare_checkpoint
from serve_app.protocol.options import Options
from serve_app.protocol.tokenizer import Tokenizer
from serve_app.settings.engine import EngineSettings
from serve_app.tables.inputs import read_rows
from serve_app.tables.row_maker import RowSpec
from serve_app.tables.rows import InputError
from serve_app.tables.settings import ReadingSettings

TEXTS = 64
HELD_OUT = 6
"""The number of texts that are held out from calibration, to measure the quantised model on."""
LENGTH = 256
FEWEST_TOKENS = 2048
"""The minimum for calibration. With fewer tokens, the weights overfit the sample."""
_AT_ONCE = 16


def from_file(path: str, checkpoint: Checkpoint) -> tuple[list[list[int]], list[list[int]]]:
    """Return calibration texts and held-out texts from the start of an input file.

    The file's rows are joined end to end and cut into equal lengths. No texts are held out unless
    the file is long enough for all of both kinds.
    """
    length = min(LENGTH, checkpoint.config.context)
    tokens = list(islice(_tokens(path, checkpoint), (TEXTS + HELD_OUT) * length))
    if len(tokens) < FEWEST_TOKENS:
        raise InputError(
            f"{path} has {len(tokens):,} tokens, and calibration needs {FEWEST_TOKENS:,}. "
            "Add text, or leave out --calibration"
        )
    texts = [tokens[start : start + length] for start in range(0, len(tokens), length)]
    return texts[:TEXTS], texts[TEXTS:] if len(texts) == TEXTS + HELD_OUT else []


def _tokens(path: str, checkpoint: Checkpoint) -> Iterator[int]:
    tokenizer = Tokenizer(checkpoint.tokenizer_json, size := checkpoint.config.vocab_size)
    for row in read_rows(path, ReadingSettings(lines=True), RowSpec(), say):
        prompt = row.prompt or "\n".join(message["content"] for message in row.messages or ())
        if row.error:
            raise InputError(f"{path}, line {row.line}: {row.error}")
        ids = tokenizer.encode(prompt + "\n") if isinstance(prompt, str) else prompt
        if not all(0 <= token < size for token in ids):
            raise InputError(f"{path}, line {row.line}: token ids must be from 0 to {size - 1}")
        yield from ids


def self_written(checkpoint: Checkpoint, settings: EngineSettings) -> list[list[int]]:
    """Return calibration texts that are sampled from the model itself.

    The model runs quantised with no calibration texts, since it may not fit in memory at full size.
    """
    length = min(LENGTH, checkpoint.config.context)
    small = settings.but(
        kv_dtype="int8", kv_cache_tokens=_AT_ONCE * length, max_batch_size=_AT_ONCE, speculate=0
    )
    info, parts = prepare_checkpoint(checkpoint, small)
    counting = {"total": info.config.layers + 2, "unit": " parts", "unit_scale": False}
    engine = build_engine(info, ProgressBar(iterable=parts, desc="Loading", **counting))
    texts: dict[str, list[int]] = {}
    for seed in range(TEXTS):
        options = Options(max_tokens=length - 1, temperature=1, seed=seed, ignore_eos=True)
        request = engine.processor.request([info.config.eos_token_id], options, stream=True)
        engine.add(request)
        texts[request.id] = list(request.prompt)
    with ProgressBar(desc="Writing text", total=TEXTS * (length - 1), unit=" tokens") as bar:
        while engine.busy:
            for event in engine.step():
                if event.error:
                    raise GenerationError(f"writing calibration text: {event.error}")
                texts[event.request_id] += event.token_ids
                bar.update(len(event.token_ids))
    return list(texts.values())
