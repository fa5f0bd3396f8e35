"""Measures what speculation gains on a copying task, and what it costs where it cannot help."""

from statistics import median

from benchmarks.harness.engine import TimedEngine, race
from benchmarks.workloads import Ask, Prompts, argument_parser, print_table
from serve_app.settings.engine import EngineSettings


def copying(prompts: Prompts, encode) -> list[Ask]:
    """Return a request to proofread a passage that needs no change, after one short example."""
    text, fixed = encode("Text:\n"), encode("\nCorrected text:\n")
    example = [*text, *encode("She were late, so we left witout her."), *fixed]
    example += encode("She was late, so we left without her.\n\n")
    passage = prompts.take(96)
    return [([*example, *text, *passage, *fixed, *passage[:2]], 90)]


def tasks(prompts: Prompts, encode) -> dict[str, tuple[list[Ask], dict]]:
    phrase = prompts.take(24)
    return {
        "copying": (copying(prompts, encode), {}),
        "sampled prose": ([(prompts.take(32), 64)], {"temperature": 1.0, "seed": 0}),
        # Drafts come from the repeated phrase, and the penalty then steers away from them.
        "failing drafts": ([(phrase * 2, 64)], {"repetition_penalty": 1.3}),
        "full batch": ([(prompts.take(8) * 2, 16) for _ in range(16)], {}),
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    lengths = (0, EngineSettings().speculate)
    engines = [TimedEngine(arguments.model, speculate=k, kv_cache_tokens=2048) for k in lengths]
    drafting = engines[1].engine
    prompts = Prompts(arguments.text, drafting.info.tokenizer_json)
    for timed in engines:
        timed.warm_up(prompts)
    rounds = [tasks(prompts, drafting.processor.tokenizer.encode) for _ in range(arguments.rounds)]

    def row(name: str) -> dict:
        before = drafting.stats()
        races = (race(engines, own[name][0], [[own[name][1]]] * 2) for own in rounds)
        gains, written = zip(*races, strict=True)
        after = drafting.stats()
        return {
            "Task": name,
            "Against speculate=0": f"{median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})",
            "Drafted": after.drafted_tokens - before.drafted_tokens,
            "Accepted": after.accepted_tokens - before.accepted_tokens,
            "Same text": "yes" if all(a == b for a, b in written) else "no",
        }

    print_table(map(row, rounds[0]))


if __name__ == "__main__":
    main()
