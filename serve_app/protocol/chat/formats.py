"""Chat templates: a checkpoint's own, a user's file, or the format of a well-known fine-tune."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ChatFormat:
    """A Jinja chat template, with the strings and tokens that end a reply under it."""

    description: str
    """The format's name in the log and in error messages."""
    template: str = field(repr=False)
    stop: tuple[str, ...] = ()
    """The strings that end a turn. If there are any, replies are also stripped of whitespace."""
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The template's variables for special tokens, such as `eos_token`."""
    closing_token: int | None = None
    """The token that the template writes after a reply. It ends generation on every route."""
    stop_token_ids: tuple[int, ...] = ()
    """The tokens that end only a chat's reply, such as one that opens the user's turn."""


_PLAIN = r"""
{%- for message in messages %}
  {%- if message.role == 'system' %}{{ message.content + '\n\n' }}
  {%- else %}{{ message.role | capitalize + ': ' + message.content + '\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""

_PYGMALION = r"""
{%- set named = messages | rejectattr('role', 'eq', 'user') | selectattr('name') | list %}
{%- set name = named[-1].name if named else 'Assistant' %}
{%- set persona = messages | selectattr('role', 'eq', 'system') | join('\n', 'content') %}
{%- if persona %}{{ name + "'s Persona: " + persona + '\n' }}{% endif %}
{{- '<START>\n' }}
{%- for message in messages if message.role != 'system' %}
  {{- ('You' if message.role == 'user' else name) + ': ' + message.content + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ name }}:{% endif %}"""

_ALPACA = r"""
{{- messages | selectattr('role', 'eq', 'system') | join('\n', 'content')
    or 'Below is an instruction that describes a task. '
       'Write a response that appropriately completes the request.' }}
{%- for message in messages if message.role != 'system' %}
  {{- '\n\n### ' + ('Instruction' if message.role == 'user' else 'Response') + ':\n' }}
  {{- message.content }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\n\n### Response:\n' }}{% endif %}"""

_GPT4ALL = r"""
{%- for message in messages %}{{ message.content + '\n' }}{% endfor %}"""

_GPT_JT = r"""
{%- for message in messages %}
  {%- if message.role == 'user' %}{{ 'Input: ' + message.content + '\n' }}
  {%- elif message.role == 'assistant' %}{{ 'Output: ' + message.content + '\n\n' }}
  {%- else %}{{ message.content + '\n\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}Output:{% endif %}"""

BUILT_IN = {
    "plain": ChatFormat("the plain dialogue", _PLAIN, ("\nUser:", "\nAssistant:")),
    "pygmalion": ChatFormat("Pygmalion's format", _PYGMALION, ("\nYou:", "\n<START>")),
    "alpaca": ChatFormat(
        "the format of Alpaca and Dolly", _ALPACA, ("### End", "### Instruction:", "### Response:")
    ),
    "gpt4all": ChatFormat("the format of GPT4All-J and instruct-gpt-j", _GPT4ALL),
    "gpt-jt": ChatFormat("GPT-JT's format", _GPT_JT, ("\n\n", "\nInput:", "\nOutput:")),
}
BUILT_IN["dolly"] = BUILT_IN["alpaca"]
