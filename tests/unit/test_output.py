"""Stream summaries, outcomes, transcripts and redaction."""

import base64
import json

import pytest

from swarm_output import LogReader, OutputSummary, determine_outcome
from swarm_secrets import Redactor
from swarm_streams import create_parser
from swarm_task import DONE, FAILED, RESULT_CHARS, FailureKind, ProviderErrorKind


def format_records(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def build_gemini_delta(text):
    return {"type": "message", "role": "assistant", "content": text}


def build_claude_message(message_id, tokens):
    message = {"id": message_id, "content": [], "usage": {"output_tokens": tokens}}
    return {"type": "assistant", "message": message}


def read_summary(agent_name, directory):
    summary = OutputSummary(agent_name, str(directory))
    summary.refresh()
    return summary


def evaluate_hop(agent_name, directory, exit_status=0):
    summary = read_summary(agent_name, directory)
    return determine_outcome(agent_name, str(directory), exit_status, summary)


def test_summary_rereads_incomplete_line(tmp_path):
    line = format_records(build_claude_message("a", 5))
    (tmp_path / "stdout").write_text(line[:20])
    summary = read_summary("claude", tmp_path)
    assert summary.spend.tokens == 0
    (tmp_path / "stdout").write_text(line)
    summary.refresh()
    assert summary.spend.tokens == 5


def test_result_is_text_after_last_tool_call(tmp_path):
    stream = format_records(
        build_gemini_delta("plan"),
        {"type": "tool_use", "tool_name": "shell", "parameters": {"command": "make"}},
        {"type": "tool_result", "error": {"type": "policy_violation"}},
        build_gemini_delta("do"),
        build_gemini_delta("ne"),
    )
    (tmp_path / "stdout").write_text(stream)
    outcome = evaluate_hop("gemini", tmp_path)
    assert (outcome.state, outcome.result) == (DONE, "done")
    assert read_summary("gemini", tmp_path).denied_calls == ["shell make"]


def test_preset_without_final_message_fails(tmp_path):
    outcome = evaluate_hop("codex", tmp_path)
    assert (outcome.state, outcome.fault) == (FAILED, None)


@pytest.mark.parametrize(
    ("agent_name", "stream", "expected_kind"),
    [
        ("gemini", "", ProviderErrorKind.AUTH),
        ("gemini", format_records(build_gemini_delta("text")), None),
        ("argv", "", None),
    ],
)
def test_stderr_is_auth_error_only_before_model_output(tmp_path, agent_name, stream, expected_kind):
    (tmp_path / "stdout").write_text(stream)
    (tmp_path / "stderr").write_text("No API key found\n")
    outcome = evaluate_hop(agent_name, tmp_path, exit_status=1)
    assert (outcome.state, outcome.fault) == (FAILED, expected_kind)


def test_exit_reason_names_signal_and_last_stderr_line(tmp_path):
    (tmp_path / "stderr").write_text("first\nlast\n")
    assert evaluate_hop("argv", tmp_path, exit_status=137).reason == "exit 137 (SIGKILL): last"


def test_long_argv_result_refers_to_stdout_file(tmp_path):
    (tmp_path / "stdout").write_text("x" * (RESULT_CHARS + 1))
    outcome = evaluate_hop("argv", tmp_path)
    assert (len(outcome.result), outcome.file) == (RESULT_CHARS, str(tmp_path / "stdout"))


@pytest.mark.parametrize(
    ("record", "state", "failure_kind"),
    [
        ({"content": "x"}, DONE, None),
        ({"ok": False}, FAILED, None),
        ({"need_continue": True}, FAILED, FailureKind.HANDED_OFF),
        ([], FAILED, None),
    ],
)
def test_job_outcome_comes_from_result_file(tmp_path, record, state, failure_kind):
    (tmp_path / "result.json").write_text(json.dumps(record))
    outcome = evaluate_hop("llm", tmp_path)
    assert (outcome.state, outcome.failure_kind) == (state, failure_kind)


def test_transcript_truncates_tool_output_and_strips_escapes(tmp_path):
    stream = format_records(
        {"type": "tool_result", "output": "\n".join("12345678")}, build_gemini_delta("\x1b[2Jdone")
    )
    (tmp_path / "stdout").write_text(stream)
    transcript = b"".join(LogReader(str(tmp_path / "stdout"), "gemini").read()).decode()
    assert transcript.splitlines()[-3:] == ["  | 6", "  | [2 more lines]", "done"]


def test_redacted_file_keeps_length_and_masks_json_escaped_secret(tmp_path):
    secret = 'key-"0123456789"'
    path = tmp_path / "stdout"
    path.write_text(json.dumps([secret]))
    size_bytes = path.stat().st_size
    list(Redactor({"OPENAI_API_KEY": secret}).redact_file(str(path)))
    assert path.stat().st_size == size_bytes
    assert b"".join(LogReader(str(path)).read()) == b'["[secret]"]'


SECRET = "pass phrase 0123456789"


def redact_data(data):
    return Redactor({"OPENAI_API_KEY": SECRET}).redact_text(data.decode()).encode()


@pytest.mark.parametrize("split_index", [1, 12, len(SECRET) - 1])
@pytest.mark.parametrize("agent_name", ["argv", "gemini"])
def test_secret_is_redacted_across_reads_and_records(tmp_path, agent_name, split_index):
    path = tmp_path / "stdout"
    reader = LogReader(str(path), agent_name)
    chunks = []
    for part in (f"first\nkey {SECRET[:split_index]}", f"{SECRET[split_index:]} last"):
        with open(path, "a") as file:
            file.write(part if agent_name == "argv" else format_records(build_gemini_delta(part)))
        chunks += reader.read(redact_data)
    assert b"".join(chunks) == b"first\n"
    assert b"".join(reader.read(redact_data, has_ended=True)) == b"key [secret] last"


@pytest.mark.parametrize("split_index", [4, 12, len(SECRET) - 1])
@pytest.mark.parametrize("has_other_record", [False, True])
def test_start_of_secret_is_not_shown_after_its_file_was_redacted(
    tmp_path, split_index, has_other_record
):
    path = tmp_path / "stdout"
    reader = LogReader(str(path), "gemini")
    records = [build_gemini_delta(f"first\nkey {SECRET[:split_index]}")]
    records += [{"type": "init"}] * has_other_record
    chunks = []
    for record in records:
        with open(path, "a") as file:
            file.write(format_records(record))
        chunks += reader.read(redact_data)
    with open(path, "a") as file:
        file.write(format_records(build_gemini_delta(f"{SECRET[split_index:]} last")))
    pattern = create_parser("gemini").fragment_prefix_pattern
    list(Redactor({"OPENAI_API_KEY": SECRET}).redact_fragments(str(path), pattern))
    text = b"".join([*chunks, *reader.read(redact_data, has_ended=True)]).decode()
    assert SECRET[:4] not in text
    assert text.startswith("first\n[secret]")
    assert text.endswith(" last")


@pytest.mark.parametrize("agent_name", ["argv", "gemini"])
def test_wrapped_secret_is_redacted_across_reads(tmp_path, agent_name):
    path = tmp_path / "stdout"
    reader = LogReader(str(path), agent_name)
    chunks = []
    for line in base64.encodebytes(b"x" * 45 + SECRET.encode()).decode().splitlines(keepends=True):
        with open(path, "a") as file:
            file.write(line if agent_name == "argv" else format_records(build_gemini_delta(line)))
        chunks += reader.read(redact_data)
    assert b"[secret]" in b"".join(chunks)


def test_secret_is_redacted_across_chunks(tmp_path):
    padding = "x" * (2**20 - 5)
    (tmp_path / "stdout").write_text(f"{padding}{SECRET}\n")
    text = b"".join(LogReader(str(tmp_path / "stdout")).read(redact_data)).decode()
    assert text.removeprefix(padding) == "[secret]\n"


def test_denied_call_and_work_summary_are_redacted_before_truncation(tmp_path):
    records = [
        {"type": "tool_use", "tool_name": "sh", "parameters": {"command": "x" * count + SECRET}}
        for count in (285, 185)
    ]
    denial = {"type": "tool_result", "error": {"type": "policy_violation"}}
    (tmp_path / "stdout").write_text(format_records(*records, denial))
    redactor = Redactor({"OPENAI_API_KEY": SECRET})
    summary = OutputSummary("gemini", str(tmp_path), redact=redactor.redact_text)
    summary.refresh()
    assert summary.denied_calls == [f"sh {'x' * 185}[secret]"]
    assert summary.summarize_work().startswith(f"> sh {'x' * 285}[secret]\n")
