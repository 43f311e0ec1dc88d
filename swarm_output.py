"""A hop's output: result.json, its usage and other totals, its outcome, and its transcript."""

import codecs
import glob
import json
import os
import re
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypedDict

lazy import gevent

from swarm_agents import Agent, get_agent
from swarm_errors import convert_storage_errors, is_transient_error
from swarm_paths import Root, read_file, replace_file, stat_regular_file
from swarm_rpc import MAX_NESTING, MAX_PAYLOAD_BYTES, decode_json
from swarm_secrets import MASK, strip_mask_padding
from swarm_streams import (
    MAX_RECORD_BYTES,
    EventKind,
    EventSource,
    JsonLinesSource,
    ModelUsage,
    OutputEvent,
    Price,
    QuotaStatus,
    Record,
    TokenUsage,
    build_price_tier,
    classify_provider_error,
    create_parser,
    find_price,
    open_agent_file,
    parse_reset_time,
)
from swarm_task import (
    DONE,
    FAILED,
    RESULT_CHARS,
    AgentSession,
    FailureKind,
    Outcome,
    ProviderErrorKind,
    Spend,
    Task,
    encode_failure_reason,
    make_failure,
)
from swarm_text import (
    decode_text,
    encode_text,
    format_short_id,
    format_single_line,
    replace_surrogates,
    strip_control_characters,
)

if TYPE_CHECKING:
    from swarm_config import ModelConfig


def _read_output_file(path: str, max_bytes: int, *, from_end: bool = False) -> bytes:
    """Return at most `max_bytes` of a file that an agent controls; nothing unless it is regular."""
    try:
        return read_file(path, max_bytes, from_end=from_end) or b""
    except OSError as error:
        if is_transient_error(error):
            raise
        return b""


def _read_stderr_tail(hop_directory: str, max_bytes: int) -> str:
    tail = _read_output_file(f"{hop_directory}/stderr", max_bytes, from_end=True)
    return tail.decode(errors="replace")


# result.json

_MAX_RESULT_FILE_BYTES = 4 * MAX_PAYLOAD_BYTES


class StoredResult(TypedDict):
    result: str | None  # None until the task ends
    result_file: str | None  # has the full text, if `result` is only its beginning


def read_job_result(directory: str, file_name: str = "result.json") -> dict[str, Any]:
    """Return the JSON object in `file_name`, or an empty one if the file is missing or invalid."""
    try:
        result = decode_json(_read_output_file(f"{directory}/{file_name}", _MAX_RESULT_FILE_BYTES))
    except ValueError:
        return {}
    return result if isinstance(result, dict) else {}


def write_result(root: Root, task: Task, outcome: Outcome, redact: Callable[[str], str]) -> None:
    """Write the result.json of `task`, keeping any keys that a job's executor wrote there.

    A result longer than `RESULT_CHARS` also goes to result.md. Raise `StorageError` on failure.
    """
    hop_directory = root.get_hop_directory(task.task_id)
    result_file = outcome.file
    with convert_storage_errors():
        if not os.path.isdir(hop_directory):
            os.makedirs(hop_directory)
        if len(outcome.result) > RESULT_CHARS and not result_file:
            result_file = f"{hop_directory}/result.md"
            replace_file(result_file, encode_text(outcome.result))
        reason = replace_surrogates(outcome.reason)
        text = replace_surrogates(outcome.result[:RESULT_CHARS])
        record: dict[str, object] = {
            "task_id": task.task_id,
            "state": outcome.state,
            "reason": reason,
            "result": text,
            "result_file": result_file or None,
        }
        if task.job or get_agent(task.agent).is_built_in:
            executor_record = read_job_result(hop_directory) or read_job_result(
                hop_directory, "partial.json"
            )
            is_ok = outcome.state == DONE or outcome.failure_kind is FailureKind.HANDED_OFF
            status = {"ok": True} if is_ok else {"ok": False, "error": reason}
            record = {"content": text, **executor_record, **status, **record}
        replace_file(f"{hop_directory}/result.json", redact(json.dumps(record)).encode())


def read_stored_result(root: Root, task: Task) -> StoredResult:
    """Return the result of `task`. After `prune`, only its beginning remains, in the ledger."""
    if not task.has_ended:
        return {"result": None, "result_file": None}
    record = read_job_result(root.get_hop_directory(task.task_id))
    if isinstance(record.get("result"), str) and "result_file" in record:
        return {"result": record["result"], "result_file": record["result_file"]}
    return {"result": task.out_head, "result_file": None}


# Usage

_MAX_PRICED_MODELS = 16  # for each launch, because each lookup starts a process
_COST_DIGITS = 9  # removes the error of floating-point sums before a comparison with a limit


def can_price(agent_name: str, model: ModelConfig, env: Mapping[str, str]) -> bool:
    """Return whether a hop of `agent_name` with `model` is expected to have a cost.

    `env` is the agent's environment. Like `find_price`, this function may yield.
    """
    agent = get_agent(agent_name)
    if agent.reports_cost or (agent.is_preset and model.price is not None):
        return True
    if not agent.is_preset:
        return False
    model_name = create_parser(agent_name).find_model_name(
        model.model, model.provider, agent.get_state_directory(env), env
    )
    return model_name is None or find_price(model_name, model.provider) is not None


class _UsageSum(NamedTuple):
    """A sum over model calls. Unlike `Spend`, it can be subtracted."""

    tokens: float = 0
    cost_usd: float = 0
    estimated_tokens: float = 0  # those that were priced with a table
    unpriced_tokens: float = 0

    def add(self, other: _UsageSum, factor: int = 1) -> _UsageSum:
        return _UsageSum(*(own + factor * value for own, value in zip(self, other, strict=True)))


class _UsageCounter:
    """Combines two lower bounds of a launch's usage: its single calls, and the agent's totals.

    The calls are known while the agent runs and after it is killed, but omit internal requests
    such as compaction. The totals include those, but may omit sub-agents or never be written.
    """

    def __init__(self, model: ModelConfig | None, earlier_totals: _UsageSum) -> None:
        self.totals = earlier_totals  # the agent's latest, which may include earlier launches
        self._model = model
        self._earlier_totals = earlier_totals
        self._calls: dict[str, _UsageSum] = {}  # by id
        self._call_sum = _UsageSum()
        self._earlier_call_ids: set[str] = set()
        self._pending_events: deque[OutputEvent] = deque()
        self._priced_models: set[tuple[str, str]] = set()

    @property
    def spend(self) -> Spend:
        calls = self._call_sum
        totals = self.totals.add(self._earlier_totals, -1)
        tokens = max(calls.tokens, totals.tokens)
        is_reported = totals.cost_usd > 0 and not totals.estimated_tokens
        if is_reported and totals.tokens >= calls.tokens:
            best = totals
        elif is_reported or totals.tokens > calls.tokens:
            best = max(calls, totals, key=lambda total: (total.cost_usd, total.tokens))
        else:
            best = calls
        priced_tokens = best.tokens - best.unpriced_tokens
        if priced_tokens <= 0 and best.cost_usd <= 0:
            return Spend.from_hop(int(tokens), None)
        is_partial = best.unpriced_tokens > 0
        is_estimated = priced_tokens < tokens or best.estimated_tokens > 0
        return Spend(int(tokens), round(best.cost_usd, _COST_DIGITS), int(is_partial), is_estimated)

    def add_event(self, event: OutputEvent, *, is_earlier: bool = False) -> None:
        """Queue a USAGE or TOTAL_USAGE event. `is_earlier` excludes its call from this launch."""
        if is_earlier:
            self._earlier_call_ids.add(event.call_id)
        elif not event.call_id or event.call_id not in self._earlier_call_ids:
            self._pending_events.append(event)

    def count_pending_events(self, main_model: str) -> None:
        """Price the queued events. This may yield, and can be killed there without losing one."""
        while self._pending_events:
            event = self._pending_events[0]
            is_single_call = event.kind is EventKind.USAGE
            total = _UsageSum()
            for usage in event.usage:
                total = total.add(self._price_usage(usage, main_model, is_single_call))
            if not self._pending_events or self._pending_events[0] is not event:
                continue  # another greenlet counted it during the lookup
            self._pending_events.popleft()
            if is_single_call:
                self._count_call(event.call_id, total)
            elif total.tokens >= self.totals.tokens:
                self.totals = total

    def _count_call(self, call_id: str, total: _UsageSum) -> None:
        """Of several records of one call, the one with the most tokens, and a price, counts."""
        previous = self._calls.get(call_id, _UsageSum())
        if (total.tokens, -total.unpriced_tokens) >= (previous.tokens, -previous.unpriced_tokens):
            self._call_sum = self._call_sum.add(previous, -1).add(total)
            if call_id:
                self._calls[call_id] = total

    def _price_usage(self, usage: ModelUsage, main_model: str, is_single_call: bool) -> _UsageSum:
        tokens = usage.tokens.total
        if usage.cost_usd is not None or not tokens:
            return _UsageSum(tokens, usage.cost_usd or 0)
        price = self.find_price(usage.model or main_model, usage.provider)
        if price is None:
            return _UsageSum(tokens, unpriced_tokens=tokens)
        cost_usd = price.compute_cost(usage.tokens, is_single_call=is_single_call)
        return _UsageSum(tokens, cost_usd, estimated_tokens=tokens)

    def find_price(self, model_name: str, provider: str = "") -> Price | None:
        """Return the template's price, or else the table's. An empty name means the template's."""
        if self._model:
            if price := self._model.price:
                rates = (price.input, price.output, price.cache_read, price.cache_write, None)
                return Price([build_price_tier(0, *rates)])
            model_name = model_name or self._model.model
            provider = provider or self._model.provider
        if len(self._priced_models) < _MAX_PRICED_MODELS:
            self._priced_models.add((model_name, provider))
        is_allowed = (model_name, provider) in self._priced_models
        return find_price(model_name, provider) if is_allowed else None


# Stream summaries

_MAX_FINAL_MESSAGE_CHARS = 2**22
_MAX_DENIED_CALLS = 20
_MAX_WORK_SUMMARY_CHARS = 12_000
_MAX_EVENT_CHARS = 2**16
_MODEL_OUTPUT_KINDS = (
    EventKind.MESSAGE,
    EventKind.MESSAGE_DELTA,
    EventKind.TOOL_CALL,
    EventKind.USAGE,
)


def get_stream_path(agent_name: str, hop_directory: str) -> str:
    """Return the path of the agent's stream. Of several matching files, choose the last by name."""
    pattern = get_agent(agent_name).stream_pattern
    if "*" not in pattern:
        return f"{hop_directory}/{pattern}"
    matches = glob.glob(f"{glob.escape(hop_directory)}/{pattern}")
    return max(matches, default=f"{hop_directory}/stdout")


def get_last_activity_time(agent_name: str, hop_directory: str) -> float | None:
    """Return the Unix time of the hop's latest output, or None if it has no output file."""
    stream_path = get_stream_path(agent_name, hop_directory)
    modification_times = []
    for path in {stream_path, f"{hop_directory}/stdout", f"{hop_directory}/stderr"}:
        with suppress(FileNotFoundError):
            modification_times.append(os.stat(path).st_mtime)
    return max(modification_times, default=None)


class OutputSummary:
    """What one launch of a preset has reported so far, in its stream and its session files.

    It depends only on those files and on `session`, so a later scheduler computes the same values.
    `redact` is applied to text before that is truncated.
    """

    def __init__(
        self,
        agent_name: str,
        hop_directory: str,
        session: AgentSession | None = None,
        model: ModelConfig | None = None,
        *,
        redact: Callable[[str], str] = str,
    ) -> None:
        self.has_reached_model = False
        self.has_reached_cost_cap = False  # the agent stopped at its own `max_cost_usd`
        self.denied_calls: list[str] = []
        self._agent = get_agent(agent_name)
        self._hop_directory = hop_directory
        self._session = session
        self._redact = redact
        self._parser = create_parser(agent_name)
        self._earlier_totals = session.earlier_totals if session else {}
        self._usage = _UsageCounter(model, self._get_earlier_usage())
        self._stream: EventSource | None = None
        self._sources: dict[str, EventSource] = {}  # the session files, by path
        self._quota: QuotaStatus | None = None
        self._error: OutputEvent | None = None  # the latest, unless the model has responded since
        self._message_parts: list[str] = []  # of the text after the last tool call
        self._message_chars = 0
        self._response_problem = ""
        self._transcript = ""  # only its end
        self._result_version: tuple[int, int] | None = None
        self._warmed_model = ""

    def _get_earlier_usage(self) -> _UsageSum:
        if not self._parser.has_session_totals:
            return _UsageSum()
        return _UsageSum(*(self._earlier_totals.get(name, 0) for name in _UsageSum._fields))

    @property
    def spend(self) -> Spend:
        """The usage of this launch. With no tokens, it is unknown."""
        return self._usage.spend

    @property
    def session_id(self) -> str:
        """The id that the stream reports, or else that of `session`."""
        return self._parser.session_id or (self._session.session_id if self._session else "")

    @property
    def session_totals(self) -> dict[str, float]:
        """The `earlier_totals` of the next launch: the agent's totals, and each file's position."""
        positions = {
            _get_position_key(path): max(source.position, source.earlier_position)
            for path, source in self._sources.items()
        }
        return self._earlier_totals | self._usage.totals._asdict() | positions

    @property
    def quota(self) -> QuotaStatus | None:
        """The latest state of the subscription, unless its window has been reset since."""
        quota = self._quota
        return None if quota and quota.reset_at and quota.reset_at <= time.time() else quota

    @property
    def final_event(self) -> OutputEvent | None:
        """The ERROR or FINAL_MESSAGE that ends the stream so far, if there is one."""
        if self._error or not self._message_parts:
            return self._error
        if self._response_problem:
            return OutputEvent(EventKind.ERROR, self._response_problem)
        return OutputEvent(EventKind.FINAL_MESSAGE, "".join(self._message_parts))

    def refresh(self) -> bool:
        """Read what is new in the stream and the session files; return whether there was any.

        This yields to other greenlets between chunks, and while a price is looked up.
        """
        if not self._agent.is_preset:
            return False
        batch_count = 0
        for source in self._iterate_sources():
            for events, is_earlier in source.read_batches():
                for event in events:
                    self._add_event(event, is_earlier)
                batch_count += 1
                if batch_count > 1:
                    gevent.sleep(0)
                self._usage.count_pending_events(self._parser.model)
        has_result = self._agent.uses_model_api and self._read_result_usage()
        self._usage.count_pending_events(self._parser.model)
        if self._parser.model != self._warmed_model and self._parser.needs_price_table:
            self._warmed_model = self._parser.model  # so that the first call need not wait
            self._usage.find_price(self._parser.model, self._parser.provider)
        return batch_count > 0 or has_result

    def _iterate_sources(self) -> Iterator[EventSource]:
        """Yield the stream first, because it has the id by which session files are found."""
        stream_path = get_stream_path(self._agent.name, self._hop_directory)
        if self._stream is None or self._stream.path != stream_path:
            self._stream = JsonLinesSource(stream_path, self._parser.parse_line)
        yield self._stream
        if self._session is None or self._agent.uses_channel:
            return
        for path in self._parser.list_session_files(self._session):
            if path not in self._sources:
                source = self._parser.open_session_file(path, self._session)
                source.earlier_position = int(self._earlier_totals.get(_get_position_key(path), 0))
                self._sources[path] = source
            yield self._sources[path]

    def _read_result_usage(self) -> bool:
        """Take the usage from a new result.json, because a custom executor may write no stream."""
        if self.spend.tokens or (self._session and self._session.is_resumed):
            return False  # after a resume, the file also covers earlier launches
        status = stat_regular_file(f"{self._hop_directory}/result.json")
        if status is None or (status.st_size, status.st_mtime_ns) == self._result_version:
            return False
        result = Record(read_job_result(self._hop_directory))
        output_tokens = result["usage"].get_count("completion_tokens")
        input_tokens = max(
            result["usage"].get_count("total_tokens") - output_tokens,
            result["usage"].get_count("prompt_tokens"),
        )
        usage = ModelUsage(TokenUsage(input_tokens, output_tokens), model=result.get_name("model"))
        self._usage.add_event(OutputEvent(EventKind.TOTAL_USAGE, usage=(usage,)))
        self._result_version = (status.st_size, status.st_mtime_ns)
        return True

    def has_resume_failed(self, exit_status: int) -> bool:
        """Return whether a resumed agent failed before any response, with no provider error."""
        if not (self._session and self._session.is_resumed):
            return False
        if self.has_reached_model or self.has_reached_cost_cap:
            return False
        outcome = determine_outcome(self._agent.name, self._hop_directory, exit_status, self)
        return outcome.state == FAILED and outcome.fault is None

    def summarize_work(self) -> str:
        """Return the end of the transcript, for an agent that takes over the task."""
        transcript = self._redact(_sanitize_text(self._transcript))  # fragments are now joined
        if len(transcript) <= _MAX_WORK_SUMMARY_CHARS:
            return transcript.strip()
        return "[earlier steps are omitted]\n" + transcript[-_MAX_WORK_SUMMARY_CHARS:].strip()

    def decode_http_status(self, exit_status: int) -> int | None:
        return self._parser.decode_http_status(exit_status)

    def _add_event(self, event: OutputEvent, is_earlier: bool) -> None:
        if event.kind in (EventKind.USAGE, EventKind.TOTAL_USAGE):
            self._usage.add_event(event, is_earlier=is_earlier)
        if is_earlier:
            return
        if event.kind in _MODEL_OUTPUT_KINDS:
            self.has_reached_model = True
        if event.text:
            self._extend_transcript(event)
        match event.kind:
            case EventKind.ERROR:
                self._reset_message(event)
            case EventKind.TOOL_CALL:
                self._reset_message()
            case EventKind.FINAL_MESSAGE:
                self._reset_message()
                self._message_parts.append(event.text)
            case EventKind.MESSAGE_DELTA if self._message_chars < _MAX_FINAL_MESSAGE_CHARS:
                self._error = None
                self._message_parts.append(event.text)
                self._message_chars += len(event.text)
            case EventKind.DENIED if len(self.denied_calls) < _MAX_DENIED_CALLS:
                description = format_single_line(self._redact(event.text))
                if description not in self.denied_calls:
                    self.denied_calls.append(description)
            case EventKind.RESPONSE_END:
                self._response_problem = event.text
            case EventKind.QUOTA:
                self._quota = event.quota
            case EventKind.COST_CAP:
                self.has_reached_cost_cap = True

    def _extend_transcript(self, event: OutputEvent) -> None:
        text = self._redact(event.text[:_MAX_EVENT_CHARS])
        transcript = self._transcript + _format_event(event._replace(text=text))
        self._transcript = transcript[-2 * _MAX_WORK_SUMMARY_CHARS :]

    def _reset_message(self, error: OutputEvent | None = None) -> None:
        self._error = error._replace(text=self._redact(error.text)) if error else None
        self._message_parts = []
        self._message_chars = 0


def _get_position_key(path: str) -> str:
    return f"position:{os.path.basename(path)}"


# Outcomes

_STDERR_TAIL_BYTES = 2000
_MAX_REASON_CHARS = 400
_MAX_ERROR_CHARS = 4000


def determine_outcome(
    agent_name: str, hop_directory: str, exit_status: int, summary: OutputSummary
) -> Outcome:
    """Return the outcome of an agent that exited without declaring one."""
    agent = get_agent(agent_name)
    if agent.is_built_in:
        return _determine_job_outcome(hop_directory, exit_status, summary)
    if agent.is_preset:
        return _determine_preset_outcome(agent, hop_directory, exit_status, summary)
    if exit_status:
        return make_failure(format_exit_reason(exit_status, hop_directory))
    stdout_path = f"{hop_directory}/stdout"
    stdout_head = _read_output_file(stdout_path, RESULT_CHARS + 1)
    return Outcome(
        DONE,
        result=stdout_head[:RESULT_CHARS].decode(errors="replace"),
        file=stdout_path if len(stdout_head) > RESULT_CHARS else "",
    )


def _determine_preset_outcome(
    agent: Agent, hop_directory: str, exit_status: int, summary: OutputSummary
) -> Outcome:
    final_event = summary.final_event
    http_status = summary.decode_http_status(exit_status)
    if final_event and final_event.kind is EventKind.ERROR:
        reason = final_event.text[:_MAX_ERROR_CHARS]
        provider_error = final_event.provider_error
        if http_status:
            provider_error = classify_provider_error(reason, http_status)
            reason = f"{http_status}: {reason}"
        reset_at = _find_reset_time(provider_error, final_event, summary.quota)
        return Outcome(
            FAILED, encode_failure_reason(reason), fault=provider_error, reset_at=reset_at
        )
    if exit_status and not summary.has_reached_model:
        # A preset reports a missing login on stderr, which cannot contain model output yet.
        for line in _read_stderr_tail(hop_directory, _STDERR_TAIL_BYTES).splitlines():
            if line and classify_provider_error(line, http_status) is ProviderErrorKind.AUTH:
                reason = format_single_line(line, _MAX_REASON_CHARS)
                return Outcome(FAILED, reason, fault=ProviderErrorKind.AUTH)
    if exit_status:
        return make_failure(format_exit_reason(exit_status, hop_directory))
    if agent.uses_channel:
        return make_failure("the agent exited without calling swarm_complete")
    if not final_event or not final_event.text.strip():
        return make_failure("the agent returned no result")
    return Outcome(DONE, result=final_event.text)


def _find_reset_time(
    provider_error: ProviderErrorKind | None, error: OutputEvent, quota: QuotaStatus | None
) -> float | None:
    """Prefer the exact time of an exhausted window, which is unrelated to other kinds of error."""
    if provider_error is None:
        return None
    is_exhausted = quota is not None and quota.percent >= 100 and not quota.is_overage
    if provider_error is ProviderErrorKind.QUOTA and is_exhausted and quota and quota.reset_at:
        return quota.reset_at
    return error.reset_at or parse_reset_time(error.text)


def _determine_job_outcome(hop_directory: str, exit_status: int, summary: OutputSummary) -> Outcome:
    record = read_job_result(hop_directory)
    if not record:
        if exit_status:
            return make_failure(format_exit_reason(exit_status, hop_directory))
        if not os.path.exists(f"{hop_directory}/result.json"):
            return make_failure("the executor wrote no result.json")
        return make_failure(
            "result.json must be a non-empty JSON object "
            f"of at most {_MAX_RESULT_FILE_BYTES >> 20} MiB and {MAX_NESTING} levels of nesting"
        )
    content = str(record.get("content") or "")
    if record.get("error") or record.get("ok") is False:
        reason = encode_failure_reason(str(record.get("error") or 'result.json has "ok": false'))
        error = summary.final_event or OutputEvent(EventKind.ERROR)
        return Outcome(FAILED, reason, content, fault=error.provider_error, reset_at=error.reset_at)
    if record.get("need_continue"):
        if record.get("tool_rounds") == 0:
            fix = "the prompt alone exceeds context_budget_tokens; increase it"
        else:
            short_id = format_short_id(os.path.basename(hop_directory))
            fix = f"`onlyne-swarm retry {short_id}` continues it"
        return make_failure(fix, FailureKind.HANDED_OFF, result=content)
    return Outcome(DONE, result=content)


def format_exit_reason(exit_status: int, hop_directory: str) -> str:
    """Return `exit_status`, the signal that it encodes, if any, and the last line of stderr."""
    reason = f"exit {exit_status}"
    if exit_status - 128 in signal.Signals:
        reason += f" ({signal.Signals(exit_status - 128).name})"
    stderr_tail = _read_stderr_tail(hop_directory, _STDERR_TAIL_BYTES)
    if last_line := stderr_tail.strip().rpartition("\n")[2]:
        reason += f": {format_single_line(last_line, _MAX_REASON_CHARS)}"
    return reason


# Transcripts

_LOG_CHUNK_BYTES = 2**20
_WRAPPED_LINE_CHARS = 60  # programs wrap base64 and hex at this width or more
_LOG_TAIL_BYTES = 2**16
_MAX_LINE_CHARS = 300
_MAX_TOOL_OUTPUT_LINES = 6


class LogReader:
    """Reads a growing output file incrementally, as text that is safe to print.

    If `agent_name` is a preset, the file is its stream, which is rendered as a transcript.
    With `raw`, the bytes are returned unchanged.
    """

    def __init__(self, path: str, agent_name: str = "", *, raw: bool = False) -> None:
        self.path = path
        self._parser = create_parser(agent_name) if get_agent(agent_name).is_preset else None
        self._is_raw = raw
        self._offset = 0
        self._fragments = ""  # the unfinished line of a streamed message
        self._fragment_chunk = (0, b"")  # the offset and content of the chunk that last extended it
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def skip_backlog(self) -> Self:
        """Skip all but the last `_LOG_TAIL_BYTES` of the unread output."""
        status = stat_regular_file(self.path)
        if status and status.st_size - _LOG_TAIL_BYTES > self._offset:
            tail = _read_output_file(self.path, _LOG_TAIL_BYTES, from_end=True)
            # Starting inside a word could show the end of a secret.
            boundary = tail.find(b"\n") + 1 or tail.find(b" ") + 1
            self._offset = status.st_size - _LOG_TAIL_BYTES + boundary
        return self

    def read(
        self, redact: Callable[[bytes], bytes] | None = None, *, has_ended: bool = False
    ) -> Iterator[bytes]:
        """Yield the output since the previous call. Unless `raw` is set, `redact` filters it.

        `redact` gets whole lines. An unfinished last line, and wrapped base64 or hex before it, is
        withheld until it is complete, or until `has_ended` says that the writer has exited.
        """
        withholds_line = redact is not None and not has_ended and not self._is_raw
        while chunk := self._read_chunk(withholds_line):
            if self._is_raw:
                yield chunk
                continue
            raw_chunk = chunk
            chunk = redact(chunk) if redact else chunk
            if self._parser is None:
                yield _sanitize_text(self._decoder.decode(chunk)).encode()
            else:
                events = (
                    event for line in chunk.split(b"\n") for event in self._parser.parse_line(line)
                )
                self._mask_stale_fragments()
                earlier_fragments = self._fragments
                data = self._render_events(events, redact, withholds_line=redact is not None)
                if data or self._fragments != earlier_fragments:
                    self._fragment_chunk = (self._offset - len(raw_chunk), raw_chunk)
                yield data
        if self._fragments and not withholds_line:
            yield self._render_events((), redact, withholds_line=False)

    def _mask_stale_fragments(self) -> None:
        """Mask the withheld text if the file was redacted since that was read.

        It may end with the start of a secret, which the masked remainder no longer completes.
        """
        if self._fragments:
            offset, chunk = self._fragment_chunk
            with open_agent_file(self.path) as file:
                file.seek(offset)
                if file.read(len(chunk)) != chunk:
                    self._fragments = MASK

    def _read_chunk(self, withholds_line: bool) -> bytes:
        with open_agent_file(self.path) as file:
            file.seek(self._offset)
            chunk = file.read(_LOG_CHUNK_BYTES)
            line_end = file.readline(MAX_RECORD_BYTES)
        chunk += line_end
        if len(line_end) == MAX_RECORD_BYTES:  # the line is too long to wait for its end
            chunk = chunk[: chunk.rfind(b" ") + 1] or chunk
        elif self._parser and not self._is_raw:
            chunk = chunk[: chunk.rfind(b"\n") + 1]
        elif withholds_line:
            line_start = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            chunk = chunk[: _skip_wrapped_lines(chunk.decode("latin-1"), line_start)]
        self._offset += len(chunk)
        return chunk

    def _render_events(
        self,
        events: Iterable[OutputEvent],
        redact: Callable[[bytes], bytes] | None,
        withholds_line: bool,
    ) -> bytes:
        """A streamed message may divide a secret between records, so its text is redacted again."""
        parts = [self._fragments]
        has_fragments = bool(self._fragments)
        for event in events:
            has_fragments |= event.kind is EventKind.MESSAGE_DELTA
            parts.append(_format_event(event))
        text = "".join(parts)
        line_start = _skip_wrapped_lines(text, text.rfind("\n") + 1)
        is_withheld = withholds_line and len(text) - line_start < MAX_RECORD_BYTES
        self._fragments = text[line_start:] if is_withheld else ""
        data = _sanitize_text(text.removesuffix(self._fragments)).encode()
        return redact(data) if redact and has_fragments and data else data


def _skip_wrapped_lines(text: str, offset: int) -> int:
    """Move `offset` back over the full lines of base64 or hex, unless they fill half a chunk."""
    pattern = re.compile(rf"[A-Za-z0-9+/]{{{_WRAPPED_LINE_CHARS}}}\r?\n\Z")
    start = offset
    while pattern.search(text, max(start - _WRAPPED_LINE_CHARS - 2, 0), start):
        start = text.rfind("\n", 0, start - 1) + 1
    return start if offset - start < _LOG_CHUNK_BYTES // 2 else offset


def _sanitize_text(text: str) -> str:
    return strip_mask_padding(strip_control_characters(text))


def _format_event(event: OutputEvent) -> str:
    """Return the transcript text of `event`, which is empty for an event that is not shown."""
    match event.kind:
        case EventKind.MESSAGE if event.text.strip():
            return event.text.lstrip("\n").rstrip() + "\n"
        case EventKind.MESSAGE_DELTA:
            return event.text
        case EventKind.TOOL_CALL:
            return f"> {format_single_line(event.text, _MAX_LINE_CHARS)}\n"
        case EventKind.TOOL_OUTPUT:
            lines = event.text.strip().splitlines()
            omitted_count = len(lines) - _MAX_TOOL_OUTPUT_LINES
            if omitted_count > 0:
                lines[_MAX_TOOL_OUTPUT_LINES:] = [f"[{omitted_count} more lines]"]
            return "".join(f"  | {line[:_MAX_LINE_CHARS]}\n" for line in lines)
        case EventKind.ERROR | EventKind.DENIED:
            return f"! {event.kind}: {format_single_line(event.text, 2 * _MAX_LINE_CHARS)}\n"
        case _:
            return ""


def read_log_tail(
    agent_name: str, hop_directory: str, line_count: int, redact: Callable[[str], str] = str
) -> list[str]:
    """Return the last `line_count` lines of stderr or, if that is blank, of the transcript."""
    text = redact(_read_stderr_tail(hop_directory, _LOG_TAIL_BYTES))
    if not text.strip():
        reader = LogReader(get_stream_path(agent_name, hop_directory), agent_name).skip_backlog()
        chunks = reader.read(lambda data: encode_text(redact(decode_text(data))), has_ended=True)
        text = b"".join(chunks).decode()
    lines = _sanitize_text(text).strip().splitlines()
    return [line[:_MAX_LINE_CHARS] for line in lines[-line_count:]]
