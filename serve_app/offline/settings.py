"""The settings that only a batch job has."""

from typing import Any, Literal

from serve_app.errors import SettingsError
from serve_app.settings.declared import Texts, described
from serve_app.tables.settings import INPUT_HELP, ReadingSettings, is_workbook

NOT_JOB_OPTIONS = ("stream_interval", "priority", "truncate_prompt_tokens")
"""Request options that a job has no flag for. A job streams nothing and runs its rows in order,
and its name for `truncate_prompt_tokens` is `input_tokens_limit`."""

Task = Literal["generate", "score", "embed", "classify", "hidden_states", "lens"]
"""What a job does with each row. Choosing among labels counts as generating."""
OUTPUT_HELP = "A .jsonl, .parquet, .csv, .xlsx or .npy file, or a folder for prediction_<step>.npz."
_TASK_FLAGS: tuple[Task, ...] = ("score", "embed", "classify", "hidden_states", "lens")
_EXCLUSIVE = (
    (*_TASK_FLAGS, "choice", "openai_output", "logits"),
    (*_TASK_FLAGS, "openai_output", "token_ids"),
    (*_TASK_FLAGS, "choice", "regex", "json_schema"),
    ("keep", "keep_all", "openai_output"),
    ("text", "sheet"),
)
"""Groups of settings, of each of which at most one may be given."""
_ONLY_FOR: dict[str, tuple[Task, ...]] = {
    "continuation_field": ("score",),
    "input_type": ("embed",),
    "dimensions": ("embed",),
    "normalize": ("embed",),
    "truncate": ("embed", "classify"),
    "layers": ("hidden_states", "lens"),
    "positions": ("hidden_states", "lens"),
    "top": ("lens",),
}
"""Maps a setting to the tasks that take it."""


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class JobSettings(ReadingSettings):
    input: str | None = described(None, INPUT_HELP)
    output: str | None = described(None, OUTPUT_HELP)
    text: str | None = described(None, "A single prompt to run, in place of INPUT.")
    keep: Texts = described((), "A column to copy to the output. Repeatable.")
    keep_all: bool = described(False, "Copy every column to the output.")
    choice: Texts = described((), "A label to choose among, each with its probability. Repeatable.")
    regex: str | None = described(None, "A regular expression that each answer must match.")
    json_schema: str | None = described(None, "A file with the JSON schema of each answer.")
    openai_output: bool = described(False, "Write the results in OpenAI's batch output format.")
    input_tokens_limit: int | None = described(
        None, "Keep only this many tokens from each prompt's end.", ge=1
    )
    score: bool = described(False, "Write each text's perplexity instead of generating.")
    continuation_field: str | None = described(
        None, "With --score, the field to score. The row's prompt is then its context."
    )
    embed: bool = described(False, "Write each text's embedding instead of generating.")
    input_type: Literal["query", "document"] | None = described(
        None, "With --embed, whether the texts are search queries or documents."
    )
    dimensions: int | None = described(None, "With --embed, keep only this many dimensions.", ge=1)
    normalize: bool | None = described(
        None, "With --embed, scale each vector to length 1. Default: as the checkpoint says."
    )
    classify: bool = described(False, "Write a classifier's label, or a reward model's score.")
    truncate: bool = described(
        False, "With --embed or --classify, keep the start of a text that is too long."
    )
    hidden_states: bool = described(False, "Save each text's hidden states in OUTPUT.states/.")
    lens: bool = described(False, "Write each layer's likeliest next tokens.")
    layers: Texts = described(
        (), "With --hidden-states or --lens, the layers to read, such as 0,6,12. Default: all."
    )
    positions: Texts = described(
        (), "The tokens to read: last, all, mean, or some such as 0,-1. Default: last; lens: all."
    )
    top: int | None = described(None, "With --lens, the tokens to give for each state. Default: 5.")
    logits: bool = described(False, "Save prompt and generation logits in OUTPUT.logits/.")
    token_ids: bool = described(False, "Write a .csv output as bare rows of token ids.")
    batch_size: int = described(
        32, "Rows in one step, the unit of --steps, --log-steps and .npz files.", ge=1, le=2**20
    )
    steps: int | None = described(None, "Read only this many steps' rows.", ge=1, le=2**40)
    log_steps: int | None = described(None, "Print the throughput every this many steps.", ge=1)
    tensorboard: str | None = described(
        None, "A folder in which to log throughput for TensorBoard."
    )
    replicas: int | None = described(
        None, "Engines to run. Default: one for each GPU, or without GPUs one for each node.", ge=1
    )
    address: str | None = described(None, "An existing Ray cluster: auto, or HOST:PORT.")
    overwrite: bool = described(False, "Replace existing output, or a different unfinished job.")
    validate_only: bool = described(
        False, "Check the options, the checkpoint and every row, and run nothing."
    )
    show_rows: bool = described(False, "Print the rows as they are read, and run nothing.")

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if (self.input is None) == (self.text is None):
            raise SettingsError("give either an INPUT file or --text")
        if self.output is None:
            self._check_without_output()
        for exclusive in _EXCLUSIVE:
            self._require_at_most_one(*exclusive)
        for name, tasks in _ONLY_FOR.items():
            is_given = getattr(self, name) != type(self).model_fields[name].default
            if is_given and self.task not in tasks:
                raise SettingsError(f"{flag(name)} is only for {' and '.join(map(flag, tasks))}")

    def _check_without_output(self) -> None:
        needs_files = self.logits or self.token_ids or self.reads_states
        printable = self.text is not None and not needs_files
        if not (printable or self.validate_only or self.show_rows):
            raise SettingsError("OUTPUT is missing: name a file or folder for the results")

    @property
    def task(self) -> Task:
        return next((task for task in _TASK_FLAGS if getattr(self, task)), "generate")

    @property
    def reads_states(self) -> bool:
        return self.hidden_states or self.lens

    @property
    def keeps_all(self) -> bool:
        """True if every input column is copied, as it is to a workbook unless --keep chooses
        some.
        """
        return self.keep_all or (is_workbook(self.output) and not self.keep)

    @property
    def row_limit(self) -> int | None:
        """The most rows to read, which is --steps times --batch-size, or None for all."""
        return self.steps and self.steps * self.batch_size
