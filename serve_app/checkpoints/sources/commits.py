"""The commit at which each hub repository is read during one start.

A start opens a repository several times, in more than one process. The hub is asked once, so that
all files come from one commit and an unreachable hub costs one wait. This module does not import
huggingface_hub, which reads its environment variables on import.
"""

from collections.abc import Mapping

Commits = Mapping[tuple[str, str], str]
"""Maps a repository and a branch or tag to a commit hash."""

pinned_commits: dict[tuple[str, str], str] = {}


def begin_start(commits: Commits | None = None) -> None:
    """Forget an earlier start's commits, so that the hub is asked again for all but `commits`."""
    pinned_commits.clear()
    pinned_commits.update(commits or {})
