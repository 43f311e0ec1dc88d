"""Exceptions, suggestions for their messages, retry backoff and the logger.

Every command imports this module, so it imports expensive modules lazily.
"""

import errno
import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
lazy import logging
lazy from difflib import get_close_matches
lazy from importlib.util import find_spec

TYPE_CHECKING = False  # importing `typing` would slow the start of every `steps` job

_MAX_NAME_CHARS = 200
_MAX_LISTED_CHOICES = 12
# These errors are caused by the machine, not by one file, so the same call can succeed later.
_TRANSIENT_ERRNOS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM),
)
# extra -> importable module -> pip requirement
_EXTRA_REQUIREMENTS = {
    "mcp": {"mcp": "'mcp>=2.4,<3'"},
    "llm": {"truststore": "truststore", "ddgs": "ddgs"},
}


class _LazyLogger:
    """Delegates to the logger "swarm", so that `logging` is imported only on first use."""

    def __getattr__(self, name: str) -> object:
        value = getattr(logging.getLogger("swarm"), name)
        if callable(value):
            setattr(self, name, value)  # later calls skip this method
        return value


if TYPE_CHECKING:
    log: logging.Logger
else:
    log = _LazyLogger()


class SwarmError(Exception):
    """An expected error. Its message, the cause and the fix, is shown without a traceback."""

    code = "error"


class UsageError(SwarmError):
    """The command line is invalid."""

    code = "usage"


class NotRunningError(SwarmError):
    """No scheduler is running."""

    code = "not_running"


class UnavailableError(SwarmError):
    """A dependency is temporarily unavailable; the same request can succeed later."""

    code = "unavailable"


class StorageError(Exception):
    """Reading or writing `swarm.db` or a result file failed. The scheduler retries indefinitely.

    This is not a `SwarmError`, because a handler that rejects an invalid request must not catch it.
    """

    def __init__(self, message: str, *, is_locked: bool = False) -> None:
        super().__init__(message)
        self.is_locked = is_locked  # another process holds the database lock


def is_transient_error(error: BaseException | None) -> bool:
    """Return whether `error` reports a full or failing disk, or a lack of descriptors or memory."""
    return isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS


@contextmanager
def convert_storage_errors(*, transient_only: bool = False) -> Iterator[None]:
    """Raise `StorageError` for an `OSError` in the block, which accesses the swarm's records.

    Pass `transient_only` for files that an agent controls: no retry repairs a directory that is in
    place of a file, so such an error is raised unchanged.
    """
    try:
        yield
    except OSError as error:
        if transient_only and not is_transient_error(error):
            raise
        raise StorageError(str(error)) from error


def describe_internal_error(error: BaseException) -> str:
    """Return the message for an unexpected `error`, whose traceback the caller has logged.

    It omits the text of `error`, which may quote a secret or a whole payload.
    """
    return f"internal error in onlyne-swarm ({type(error).__name__}); see .onlyne/logs/swarm.log"


def compute_backoff(
    retry_index: int, *, initial_s: float, max_s: float, factor: float = 2
) -> float:
    """Return `initial_s * factor ** retry_index`, up to `max_s`. The first retry has index 0."""
    try:
        return min(initial_s * float(factor) ** retry_index, max_s)
    except OverflowError:
        return max_s


def iterate_backoff(*, initial_s: float, max_s: float, factor: float = 2) -> Iterator[float]:
    """Yield the delay of `compute_backoff` for each successive retry, without end."""
    for retry_index in itertools.count():
        yield compute_backoff(retry_index, initial_s=initial_s, max_s=max_s, factor=factor)


def find_closest_match(name: str, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    """Return the choice most similar to `name`, or None if no similarity reaches `cutoff`."""
    # Matching is quadratic in the length of `name`.
    matches = get_close_matches(name[:_MAX_NAME_CHARS], list(choices), 1, cutoff)
    return matches[0] if matches else None


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return the fix for an error about a `name` that is not in `choices`."""
    sorted_choices = sorted(choices)
    if not sorted_choices:
        return "none is defined"
    if match := find_closest_match(name, sorted_choices):
        return f"did you mean {match}?"
    listed_choices = sorted_choices[:_MAX_LISTED_CHOICES]
    if len(sorted_choices) > _MAX_LISTED_CHOICES:
        listed_choices.append("...")
    return f"use one of {', '.join(listed_choices)}"


def build_unknown_workspace_error(name: str, known_names: Iterable[str]) -> SwarmError:
    suggestion = format_suggestion(name, known_names)
    return SwarmError(f"unknown workspace: {name[:_MAX_NAME_CHARS]}; {suggestion}")


def require_extra(extra: str) -> None:
    """Raise `SwarmError` unless every package of the optional dependency `extra` is installed."""
    requirements = _EXTRA_REQUIREMENTS[extra]
    if not all(map(find_spec, requirements)):
        install_command = f"{sys.executable} -m pip install {' '.join(requirements.values())}"
        raise SwarmError(
            f"the optional dependency [{extra}] is not installed; run `{install_command}`"
        )
