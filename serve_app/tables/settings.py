"""The flags that say how an input file is read."""

import io
from collections.abc import Mapping
from typing import Any, Self

from serve_app.errors import SettingsError
from serve_app.settings.declared import Declared, Texts, described
from serve_app.tables.text_files import read_setting_file

INPUT_HELP = "A .jsonl, .json, .csv, .tsv, .xlsx, .parquet, .npy or .txt file."


class ReadingSettings(Declared):
    lines: bool = described(False, "Read a .txt file as one prompt a line.")
    sheet: str | None = described(None, "The sheet to read, if several have a prompt column.")
    prompt_field: str | None = described(None, "The field or column that holds the prompt.")
    template: str | None = described(None, "Builds each prompt from columns: 'Review: {Review}'.")
    template_file: str | None = described(None, "A file that holds the template.")
    encoding: str | None = described(
        None, "The encoding of a text file that is neither UTF-8 nor UTF-16."
    )
    option_column: Texts = described(
        (), "A column such as temperature or context that does set that option. Repeatable."
    )
    data_column: Texts = described(
        (), "A column that is only data, although it has an option's name. Repeatable."
    )

    def model_post_init(self, _: Any) -> None:
        self._require_at_most_one("template", "template_file", "prompt_field")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise SettingsError(f"encoding: {self.encoding!r} is not a text encoding") from None

    def _require_at_most_one(self, *names: str) -> None:
        if len(used := [name for name in names if getattr(self, name)]) > 1:
            first, second = (f"--{name.replace('_', '-')}" for name in used[:2])
            raise SettingsError(f"{first} cannot be combined with {second}")

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], saved: Mapping[str, Any] = {}) -> Self:
        """Build the settings from command-line flags, which override the `saved` values.

        The result's `template` is the template's final text, whichever flag gave it.
        """
        settings = cls(**cls.from_text({**saved, **flags}))
        if settings.template_file:
            # Drop the last line break, which editors add: the model would answer on a new line.
            text = read_setting_file("template_file", settings.template_file).removesuffix("\n")
            return settings.but(template=text or " ", template_file=None)
        # Turn \n into a line break, which is hard to type in a shell.
        if "template" in flags and settings.template:
            return settings.but(template=settings.template.replace("\\n", "\n"))
        return settings


def is_workbook(name: str | None) -> bool:
    return name is not None and name.lower().endswith(".xlsx")
