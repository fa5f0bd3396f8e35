"""Measures the quality that `gptj convert --quantize` lost, on held-out text."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.checkpoints.sources.progress import ProgressBar
from serve_app.engine.engine import Engine
from serve_app.evaluation.scores import Comparison, Text, run_in_order
from serve_app.loading import build_engine, prepare
from serve_app.model.quantize import restored, rows_at_once
from serve_app.model.quantize.calibration import read_unrounded
from serve_app.model.weights import Matrix
from serve_app.protocol.heads import pooling_weights
from serve_app.protocol.options import Options
from serve_app.protocol.tokenizer import Tokenizer
from serve_app.settings.engine import EngineSettings

_PASSAGES = Path(__file__).with_name("held_out.txt")


def rounding_loss(
    original: Checkpoint, folder: Path, settings: EngineSettings, own_texts: Sequence[list[int]]
) -> str:
    """Return a sentence that compares the quantised model in `folder` with the original.

    The quantised model runs as it would be served. The original runs one layer at a time, so that
    it fits in memory. Without `own_texts`, built-in English passages are used.
    """
    config = original.config
    tokenizer = Tokenizer(original.tokenizer_json, config.vocab_size)
    passages = own_texts or map(tokenizer.encode, _PASSAGES.read_text("utf-8").split("\n\n"))
    texts = [[config.eos_token_id, *tokens][: config.context] for tokens in passages]
    counting = {"total": config.layers + 2, "unit": " parts", "unit_scale": False}
    parts = ProgressBar(iterable=original.parts(), desc="Measuring the loss", **counting)
    states, head = read_unrounded(config, parts, texts)
    small = settings.but(
        model=str(folder),
        quantize="none",
        prefix_lm=False,
        kv_cache_tokens=2 * max(map(len, texts)),
    )
    tokens = sum(map(len, texts)) - len(texts)
    source = "the calibration file's later text" if own_texts else "built-in English text"
    start = f"On {tokens:,} tokens of {source}, which it did not calibrate on,"
    if head is None:
        similarity = _similarity(build_engine(*prepare(small)), texts, states)
        return f"{start} its vectors' cosine to the original's is {similarity:.4f}."
    with closing(Comparison([Text(ids[1:], ids[:1]) for ids in texts], tokens)) as comparison:
        before = comparison.add_logits(_logits(rows[:-1], head) for rows in states)
        del head
        after = comparison.add_engine(build_engine(*prepare(small)), Options())
    assert after.perplexity_ratio
    return (
        f"{start} perplexity went from {before.perplexity.value:.2f} to "
        f"{after.perplexity.value:.2f}: {after.perplexity_ratio.as_change()}. "
        f"KL is {after.kl:.4f}, and the top token is the same {after.top_token_agreement:.1%} "
        "of the time."
    )


def _logits(states: Tensor, head: Matrix) -> Tensor:
    slices = map(restored, head.slices(8 * rows_at_once(head)))
    return torch.cat(
        [functional.linear(states, s.weight.float(), s.bias.float()) for s in slices], 1
    )


def _similarity(engine: Engine, texts: list[list[int]], states: list[Tensor]) -> float:
    """Return the mean cosine similarity of the quantised and the original model's embeddings.

    `engine` runs the quantised model. `states` has the original's final hidden states for each
    text, which are pooled here in the same way.
    """
    mode = "lasttoken" if engine.info.classifier else engine.info.embedder.mode
    make = engine.processor.maker(Options(max_tokens=0), pooling=mode)
    cosines = []
    for rows, output in zip(states, run_in_order(engine, list(map(make, texts))), strict=True):
        first, weights = pooling_weights(mode, len(rows))
        wanted = torch.from_numpy(weights).float() @ rows[first : first + len(weights)]
        cosines.append(functional.cosine_similarity(wanted, torch.tensor(output.pooled), dim=0))
    return float(torch.stack(cosines).mean())
