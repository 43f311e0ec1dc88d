"""Runs before an agent's next model call: enforces the checkpoint, and prints the pending notes.

Usage: steer.py HOP_DIRECTORY [EVENT_NAME]. With EVENT_NAME, stdin and stdout are the JSON of a
vendor's hook. Without it, only the checkpoint runs. This starts once for each model call, so it
imports `json` only if there is a note. The agent `llm` calls its functions directly.
"""

import os
import sys
import time
lazy import json
lazy from contextlib import suppress

NOTES_ONLY_EVENT = "notes"  # the caller waits at the checkpoint separately
MIN_POLL_INTERVAL_S = 0.005
MAX_POLL_INTERVAL_S = 0.5


def enter_root(hop_directory: str) -> str:
    """Change to the swarm's root, and return the path of `hop_directory` relative to it.

    That path stays valid if the root is moved. If it has been moved already, it is an ancestor of
    the working directory, or the target of the link that its scheduler has published. Until
    one of these exists, this waits, because no limit could be enforced.
    """
    root_path = hop_directory.rsplit("/", 3)[0]
    relative_path = hop_directory.removeprefix(f"{root_path}/")
    state_home = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state_home):
        state_home = os.path.expanduser("~/.local/state")
    link_path = f"{state_home}/onlyne-swarm/moved/{os.environ.get('ONLYNE_SWARM_ID')}"
    try:
        candidates = [root_path or "/", link_path]
        if not os.path.isdir(hop_directory):
            parts = os.getcwd().split("/")
            candidates += ("/".join(parts[:count]) for count in range(len(parts), 1, -1))
        while True:
            for candidate in candidates:
                if os.path.isdir(f"{candidate}/{relative_path}"):
                    os.chdir(candidate)
                    return relative_path
            if os.path.isdir(candidates[0]) or os.path.isdir(link_path):
                break  # only the hop's directory is missing
            time.sleep(MAX_POLL_INTERVAL_S)
    except OSError:  # the working directory was deleted
        pass
    return hop_directory


def wait_at_checkpoint(hop_directory: str) -> None:
    """If the FIFO `checkpoint` exists, wait until a scheduler deletes `checkpoint.wait`."""
    interval_s = MIN_POLL_INTERVAL_S
    directory_fd = None
    try:
        directory_fd = os.open(hop_directory, os.O_RDONLY)  # it follows a move of the root
        # Unlike `stat`, listing a directory revalidates a network file system's cache.
        if "checkpoint" not in os.listdir(directory_fd):
            return
        os.close(os.open("checkpoint.wait", os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=directory_fd))
        # Unlike O_WRONLY, O_RDWR succeeds if the FIFO has no reader on this host.
        fifo_fd = os.open("checkpoint", os.O_RDWR | os.O_NONBLOCK, dir_fd=directory_fd)
        with open(fifo_fd, "wb", buffering=0) as fifo:
            fifo.write(b".")
        while {"checkpoint", "checkpoint.wait"}.issubset(os.listdir(directory_fd)):
            time.sleep(interval_s)
            interval_s = min(interval_s * 1.1, MAX_POLL_INTERVAL_S)
    except OSError:  # the hop has ended, or its directory was deleted
        return
    finally:
        if directory_fd is not None:
            os.close(directory_fd)


def list_pending_notes(hop_directory: str) -> list[str]:
    try:
        names = os.listdir(f"{hop_directory}/notes")
    except OSError:
        return []
    return [f"{hop_directory}/notes/{name}" for name in sorted(names) if name.endswith(".pending")]


def claim_notes(paths: list[str]) -> list[str]:
    """Mark the notes at `paths` as delivered, and return the texts that no parallel hook claimed."""
    texts = []
    for path in paths:
        with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            os.rename(path, path.removesuffix(".pending") + ".delivered")
            texts.append(file.read())
    return texts


def is_sub_agent_call(hop_directory: str, hook_input: bytes) -> bool:
    """Gemini CLI names no sub-agent, so its hooks log each one's start as "+" and its end as "-"."""
    with suppress(OSError), open(f"{hop_directory}/sub-agents", "rb") as file:
        log = file.read()
        return log.count(b"+") > log.count(b"-")
    return bool(json.loads(hook_input).get("agent_id"))


def main(hop_directory: str, event_name: str = "") -> None:
    hook_input = sys.stdin.buffer.read()
    hop_directory = enter_root(hop_directory)
    if event_name != NOTES_ONLY_EVENT:
        wait_at_checkpoint(hop_directory)
    paths = list_pending_notes(hop_directory)
    if not event_name or not paths or is_sub_agent_call(hop_directory, hook_input):
        return
    if texts := claim_notes(paths):
        output = {"hookEventName": event_name, "additionalContext": "\n\n".join(texts)}
        print(json.dumps({"hookSpecificOutput": output}))


if __name__ == "__main__":
    main(*sys.argv[1:])
