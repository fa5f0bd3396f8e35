"""What every group of settings has in common."""

from dataclasses import dataclass

from serve_app.errors import SettingsError
from serve_app.settings.fields import problems


@dataclass(frozen=True, kw_only=True)
class SettingsGroup:
    """Checks its `described` fields when it is made."""

    def __post_init__(self) -> None:
        for name, problem in problems(self):
            raise SettingsError(f"{name}: {problem}")
