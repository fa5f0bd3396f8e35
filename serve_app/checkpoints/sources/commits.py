"""Pins each hub repository to one commit while a model is being loaded.

Loading opens a repository several times, in more than one process. The hub is asked once, so that
all files come from one commit and an unreachable hub costs one wait. This module does not import
huggingface_hub, which reads its environment variables on import.
"""

from collections.abc import Mapping

Commits = Mapping[tuple[str, str], str]
"""Maps a repository and a branch or tag to a commit hash."""

pinned_commits: dict[tuple[str, str], str] = {}


def begin_start(commits: Commits | None = None) -> None:
    """Replace the pinned commits with `commits`, or with none, before a model is loaded.

    The hub will be asked again for the commit of any other repository.
    """
    pinned_commits.clear()
    pinned_commits.update(commits or {})
