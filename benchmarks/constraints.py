"""Measures the throughput cost of constraining every request in a batch to a JSON schema."""

from statistics import median

from benchmarks.harness.engine import TimedEngine, race
from benchmarks.workloads import WARM_UP, WORKLOADS, Prompts, argument_parser

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0},
        "mood": {"enum": ["glad", "sad"]},
        "quote": {"type": "string", "maxLength": 80},
    },
    "required": ["name", "age", "mood", "quote"],
    "additionalProperties": False,
}
# The schema is too long to finish, so both batches generate the same number of tokens.
PEOPLE = {"structured_outputs": {"json": {"type": "array", "items": PERSON, "minItems": 20}}}
SAMPLED = {"temperature": 1.0, "seed": 0}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="mixed")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    engines = [TimedEngine(arguments.model, speculate=0, kv_cache_tokens=8192) for _ in range(2)]
    prompts = Prompts(arguments.text, engines[0].engine.info.tokenizer_json)
    options = [[SAMPLED], [SAMPLED | PEOPLE]]
    race(engines, prompts.asks(WARM_UP), options)
    shares = []
    for _ in range(arguments.rounds):
        share, (free, held) = race(engines, prompts.asks(WORKLOADS[arguments.workload]), options)
        if list(map(len, free)) != list(map(len, held)):
            raise SystemExit("the two batches wrote different numbers of tokens")
        shares.append(share)
    print(f"Of the free rate: {median(shares):.3f} ({min(shares):.3f} to {max(shares):.3f})")


if __name__ == "__main__":
    main()
