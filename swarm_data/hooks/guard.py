"""Runs before a tool call, and enforces the rules that the vendor's own options cannot express.

Usage: guard.py HOP_DIRECTORY. Stdin has the call, as JSON with `tool_name`, `tool_input` and `cwd`.
The rules are in `guard.json` in HOP_DIRECTORY. A denial is exit status 2, with the reason on stderr.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from itertools import dropwhile
from typing import Any, NamedTuple, TypedDict

DENIED_EXIT_STATUS = 2
SHELL_TOOLS = ("bash", "run_shell_command")
FILE_PROGRAMS = (["rm"], ["mv"], ["cp"], ["mkdir"], ["git", "rm"], ["git", "mv"])
# For each program that reads files, a pattern of the arguments with which it writes or executes.
READING_PROGRAMS = {
    **dict.fromkeys(("cat", "cd", "cut", "diff", "echo", "grep", "head"), "(?!)"),
    **dict.fromkeys(("ls", "nl", "pwd", "stat", "tail", "true", "wc"), "(?!)"),
    "find": r"-(exec|ok|delete|fprint|fls).*",
    "rg": r"--(pre|hostname-bin).*",
}
_WORD = r"""(?:'[^']*'|"(?:[^"\\]|\\.)*+"|\\.|[^\s;&|<>()'"\\])++"""
_TOKEN = re.compile(
    r"(?P<space>[ \t]+|\\\n|#[^\n]*)"
    rf"|(?P<redirection>\d*(?:<<<|<<-?|>>|>&|<&|>\||[<>])|&>>?)[ \t]*(?P<target>{_WORD})"
    rf"|(?P<separator>[;&|\n])|(?P<word>{_WORD})",
    re.DOTALL,
)
_WORD_PART = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*+)"|\\(.)|([^'"\\]+)""", re.DOTALL)
_SUBSTITUTION = re.compile(r"`|\$[(\[]|\$\{(?!\w+\})")


class Rules(TypedDict):
    writable_directories: list[str]
    checks_commands: bool  # false if bubblewrap confines them
    command_prefixes: list[list[str]] | None  # None if the vendor enforces them


class DeniedError(Exception):
    """The call violates a rule."""


class UnsupportedSyntaxError(DeniedError):
    def __init__(self) -> None:
        super().__init__("command substitution and subshells are not allowed; use plain commands")


class Word(NamedTuple):
    text: str  # without quotes
    is_dynamic: bool  # the shell expands a variable, a tilde or braces in it


class SimpleCommand(NamedTuple):
    words: list[Word]
    output_paths: list[Word]


def parse_word(source: str) -> Word:
    text = ""
    is_dynamic = source.startswith("~")
    for single_quoted, double_quoted, escaped, bare in _WORD_PART.findall(source):
        expanded_text = re.sub(r"\\.", "", double_quoted) + bare
        if _SUBSTITUTION.search(expanded_text) or (bare.endswith("$") and bare != source):
            raise UnsupportedSyntaxError  # the second form is $'...', which has its own escapes
        is_dynamic |= "$" in expanded_text or "{" in bare
        unescaped_text = re.sub(r'\\([$`"\\])', r"\1", double_quoted)
        text += single_quoted + unescaped_text + escaped.strip("\n") + bare
    return Word(text, is_dynamic)


def skip_here_document(script: str, position: int, delimiter_source: str) -> int:
    """Return the position after the here-document whose body begins at `position`."""
    delimiter = parse_word(delimiter_source).text
    end = re.compile(rf"(?m)^\t*{re.escape(delimiter)}$").search(script, position)
    end_position = end.end() if end else len(script)
    if delimiter == delimiter_source and _SUBSTITUTION.search(script, position, end_position):
        raise UnsupportedSyntaxError
    return end_position


def iterate_commands(script: str) -> Iterator[SimpleCommand]:
    """Yield the simple commands in `script`. Raise `UnsupportedSyntaxError` if it has others."""
    command = SimpleCommand([], [])
    delimiters: list[str] = []
    position = 0
    while position < len(script):
        token = _TOKEN.match(script, position)
        if token is None:
            raise UnsupportedSyntaxError
        position = token.end()
        operator = (token["redirection"] or "").lstrip("0123456789")
        if token["word"]:
            command.words.append(parse_word(token["word"]))
        elif operator in ("<<", "<<-"):
            delimiters.append(token["target"])
        elif operator:
            target = parse_word(token["target"])
            is_descriptor = operator == ">&" and re.fullmatch(r"\d+|-", target.text)
            if ">" in operator and not is_descriptor and target.text != os.devnull:
                command.output_paths.append(target)
        elif token["separator"]:
            yield command
            command = SimpleCommand([], [])
            while delimiters and token["separator"] == "\n":
                position = skip_here_document(script, position, delimiters.pop(0))
    yield command


def check_path(path: Word, directories: list[str], rules: Rules) -> None:
    """Raise `DeniedError` unless `path` is writable from each possible working directory."""
    roots = [os.path.join(os.path.realpath(root), "") for root in rules["writable_directories"]]
    real_paths = [os.path.realpath(os.path.join(start, path.text)) for start in directories]
    is_inside = all(f"{real_path}/".startswith(tuple(roots)) for real_path in real_paths)
    if path.is_dynamic or not is_inside:
        raise DeniedError(
            f"this hop cannot change {path.text}; it can change only literal paths in "
            + ", ".join(rules["writable_directories"])
        )


def is_reading_command(argv: list[str]) -> bool:
    if argv[0] == "sed":
        return bool(re.fullmatch(r"-n [\d,$;p]+(?: [^- ][^ ]*)*", " ".join(argv[1:])))
    pattern = READING_PROGRAMS.get(argv[0])
    return pattern is not None and not any(re.fullmatch(pattern, word) for word in argv[1:])


def list_changed_paths(words: list[Word]) -> list[Word]:
    """Return the paths that the command `words` changes, if it is git or manages files."""
    words = list(dropwhile(lambda word: re.match(r"\w+=", word.text), words))
    argv = [word.text for word in words]
    if argv[:1] == ["git"] and any(re.fullmatch("--output(=.*)?", word) for word in argv):
        raise DeniedError("git's --output is not allowed; read the command's output instead")
    for program in FILE_PROGRAMS:
        if argv[: len(program)] == program:
            arguments = words[len(program) :]
            if program == ["cp"] and not any(re.match(r"-\w*t|--t", word) for word in argv):
                arguments = [word for word in arguments if not word.text.startswith("-")][-1:]
            # An option may contain a path, as in --target-directory=DIR and -tDIR.
            paths = [
                word._replace(text=re.sub(r"^(--[\w-]*=?|-[a-su-zA-Z]*t?)", "", word.text))
                for word in arguments
            ]
            return [path for path in paths if path.text]
    return []


def check_script(script: str, directory: str, rules: Rules) -> None:
    prefixes = rules["command_prefixes"]
    try:
        commands = list(iterate_commands(script))
    except UnsupportedSyntaxError:
        if prefixes is None and not re.search(r"\b(rm|mv|cp|mkdir)\s|--output", script):
            return
        raise
    directories = [directory]  # a `cd` may fail, so the earlier ones remain possible
    for words, output_paths in commands:
        argv = [word.text for word in words]
        for path in (*list_changed_paths(words), *output_paths):
            check_path(path, directories, rules)
        if argv[:1] == ["cd"]:
            is_known = len(words) == 2 and not words[1].is_dynamic and argv[1] != "-"
            directories += [os.path.join(directories[-1], argv[1]) if is_known else "/"]
        if prefixes is None or not argv or is_reading_command(argv):
            continue
        if not any(argv[: len(prefix)] == prefix for prefix in prefixes):
            raise DeniedError(
                f"{' '.join(argv[:3])} does not begin with one of this hop's allowed commands: "
                + ", ".join([*map(" ".join, prefixes), *READING_PROGRAMS, "sed -n"])
            )


def check_call(call: dict[str, Any], rules: Rules) -> None:
    arguments = call["tool_input"]
    tool_name = call["tool_name"].lower()
    directory = os.path.join(
        call["cwd"], arguments.get("dir_path") or arguments.get("workdir") or ""
    )
    if tool_name in SHELL_TOOLS:
        if rules["checks_commands"]:
            check_script(arguments["command"], directory, rules)
        return
    if tool_name == "apply_patch":
        paths = re.findall(r"(?m)^\s*\*\*\* (?:\w+ File|Move to): (.+)", arguments["command"])
    else:
        paths = [arguments.get("file_path") or arguments["path"]]
    for path in paths:
        check_path(Word(path, path.startswith(("~", "@", "file:"))), [directory], rules)


def main(hop_directory: str) -> int:
    try:
        with open(f"{hop_directory}/guard.json", "rb") as file:
            check_call(json.load(sys.stdin.buffer), json.load(file))
    except Exception as error:  # any other exit status would let the call run unchecked
        reason = error if isinstance(error, DeniedError) else f"cannot check the call: {error!r}"
        print(f"Denied by onlyne-swarm: {reason}", file=sys.stderr)
        return DENIED_EXIT_STATUS
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
