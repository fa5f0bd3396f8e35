"""Output constraints, each with a check of the text that does not use llguidance."""

import json
import re

import jsonschema

SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["glad", "sad", "très ému 😀"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["mood", "stars"],
    "additionalProperties": False,
    "$defs": {"tag": {"type": "string", "maxLength": 3}},
}
PATTERN = r"(ab|c{2}é)+-[0-9]{3}"
LABELS = ["yes", "yes, but", 'say "no"\n', "<|endoftext|>", "e\u0301 😀"]
SUMS = 'root ::= "(" root "+" digit ")" | digit\ndigit ::= [0-9]'


def fits_schema(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


def is_sum(text):
    inner = re.fullmatch(r"\((.+)\+[0-9]\)", text)
    return is_sum(inner[1]) if inner else bool(re.fullmatch("[0-9]", text))


JUDGED = [
    ({"json": SCHEMA}, fits_schema),
    ({"regex": PATTERN}, lambda text: re.fullmatch(PATTERN, text)),
    ({"choice": LABELS}, LABELS.__contains__),
    ({"grammar": SUMS}, is_sum),
]
