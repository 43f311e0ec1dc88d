"""What agents and their providers report: errors, prices, streams and session files.

A parser turns a vendor's records into `OutputEvent`s. It reads each field through `Record`, so a
field of an unexpected type counts as absent and costs no other field.
"""

import glob
import io
import json
import os
import re
import shlex
import stat
import sys
import time
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import closing, suppress
from enum import StrEnum, auto
from functools import cache
from typing import BinaryIO, NamedTuple, override
lazy import sqlite3
lazy import tomllib
lazy from datetime import UTC, datetime, timedelta, timezone, tzinfo
lazy from email.utils import parsedate_to_datetime
lazy from urllib.parse import quote
lazy from zoneinfo import ZoneInfo

lazy from genai_prices import Usage, calc_price
lazy from genai_prices.types import ModelPrice, TieredPrices
lazy from gevent.lock import Semaphore

from swarm_errors import SwarmError
from swarm_paths import is_networked, stat_regular_file
from swarm_task import LLM, STEPS, AgentSession, ProviderErrorKind
from swarm_text import replace_surrogates
from swarm_validation import JsoncDocument
lazy from swarm_process import build_python_command, run_command

# Errors

_MAX_SCANNED_CHARS = 2000
_HTTP_STATUS_PATTERN = r"(?:^|status:? |Error: |HTTP |Error code: |\()([45]\d\d)\b"
_ZHIPU_CODE_PREFIX = r"""(?:\[|(?:code|type)\\?["']?: ?\\?["']?)"""


class _ErrorRule(NamedTuple):
    kind: ProviderErrorKind | None  # None if the error concerns only this request
    pattern: str = ""  # empty matches any message
    http_statuses: Container[int | None] | None = None  # None matches any status


# The first matching rule decides; docs/usage.md has the table with links. Patterns are whole
# phrases, because the error for an invalid request may quote any name in the user's code.
_ERROR_RULES = (
    # OpenAI answers 429 to one request above the per-minute limit, which no retry can fix.
    _ErrorRule(None, r"request.too.large|prompt is too long|context.(length|window).exceeded"),
    # Codex reports a filtered or truncated response as a disconnected stream.
    _ErrorRule(None, r"\bcontent_filter\b|reason: max_output_tokens"),
    # OpenRouter's guardrails and moderation; Zhipu's overlong prompt and sensitive content.
    _ErrorRule(None, r"request blocked|was flagged|requires moderation", (400, 403)),
    _ErrorRule(None, _ZHIPU_CODE_PREFIX + r"(1261|1301)\b"),
    # OpenRouter's limit on concurrent spending is a rate limit; any other 402 is an empty balance.
    _ErrorRule(ProviderErrorKind.QUOTA, r"in.flight.(budget|spending|requests)", (402,)),
    _ErrorRule(ProviderErrorKind.BILLING, http_statuses=(402,)),
    # The codes of Anthropic and OpenAI, which come with status 400 or 429.
    _ErrorRule(
        ProviderErrorKind.BILLING,
        r"\bbilling_error|credit balance|\bcredit_balance_|\binsufficient_quota|spend_limit_(exceeded|reached)"
        r"|organization_usage_limit_exceeded|reached your (specified )?(workspace )?API usage limits",
    ),
    # The messages of Codex, which omit the status, and of Claude Code and Gemini.
    _ErrorRule(
        ProviderErrorKind.BILLING,
        r"out of credits|\bspend(ing)? (cap|limit)\b|quota exceeded\. check your plan"
        r"|credits are depleted|insufficient (balance|credits)|org is out of usage"
        r"|usage is paused for your organization|usage allocation has been disabled",
    ),
    # Zhipu's empty balance and locked account, which come with status 429.
    _ErrorRule(ProviderErrorKind.BILLING, _ZHIPU_CODE_PREFIX + r"(1113|1121)\b|余额不足|已欠费"),
    # Gemini words a rate limit as OpenAI words an empty balance, so it must match first.
    _ErrorRule(ProviderErrorKind.QUOTA, r"RESOURCE_EXHAUSTED|ai\.google\.dev|exceeded for metric"),
    _ErrorRule(ProviderErrorKind.BILLING, r"exceeded your current quota, please check your plan"),
    _ErrorRule(ProviderErrorKind.QUOTA, http_statuses=(429,)),
    _ErrorRule(ProviderErrorKind.AUTH, http_statuses=(401,)),
    _ErrorRule(ProviderErrorKind.OUTAGE, http_statuses={408, *range(500, 600)}),
    # Agents that omit the status: a subscription's limit, or a provider's rate limit.
    _ErrorRule(
        ProviderErrorKind.QUOTA,
        r"\brate.?limit(ed|_error|_exceeded|$| (reached|exceeded))|\busage.limit|hit your .*limit"
        r"|(exceeded|exhausted|insufficient).{1,20}quota|quota exceeded|limit exhausted"
        r"|out of (extra usage|usage credits)|exhausted your capacity|too many requests",
    ),
    # A 403 for one model does not affect the provider's other models.
    _ErrorRule(None, r"\bmodel\b", (403,)),
    # Any other 403 is a rejected login only if its message says so.
    _ErrorRule(
        ProviderErrorKind.AUTH,
        r"\bauthentication.(error|failed|required)|\bunauthori[sz]ed\b|ProviderAuth|api key"
        r"|not logged in|(log|sign) ?in again|run /login|refresh token"
        r"|\btoken (has |is |was )?(been )?(expired|revoked)|invalid_api_key"
        r"|(organization|account) (has been|is|was) (disabled|suspended|deactivated)",
    ),
    # With no status, no response arrived or the stream broke off. DeepSeek and Zhipu report
    # that in `finish_reason`.
    _ErrorRule(
        ProviderErrorKind.OUTAGE,
        r"overloaded|high (demand|load)|at capacity|server.?error|service unavailable"
        r"|connection (error|failed)|network.error|fetch failed|(unable to|cannot) connect"
        r"|ECONN|ENOTFOUND|EAI_AGAIN|timed out|stream disconnected|error sending request"
        r"|socket hang up|^terminated$|insufficient_system_resource|provider returned error",
        (None,),
    ),
)


def classify_provider_error(
    message: str, http_status: int | None = None
) -> ProviderErrorKind | None:
    """Return the kind of provider error that `message` reports, or None for a task's own failure.

    `message` must come from an agent's error field, never from a model's or a tool's output.
    Unless `http_status` is an error status, the status is parsed from `message`.
    """
    message = message[:_MAX_SCANNED_CHARS]
    if http_status is None or not 400 <= http_status < 600:
        match = re.search(_HTTP_STATUS_PATTERN, message)
        http_status = int(match[1]) if match else None
    for kind, pattern, http_statuses in _ERROR_RULES:
        has_status = http_statuses is None or http_status in http_statuses
        if has_status and re.search(pattern, message, re.IGNORECASE):
            return kind
    return None


# Reset times


class QuotaStatus(NamedTuple):
    """The most used window of a subscription."""

    percent: float
    reset_at: float | None
    is_overage: bool  # the window is used up, and further calls are billed


_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_ZHIPU_UTC_OFFSET_HOURS = 8
_CLOCK_ROUNDING_S = 60  # a clock time omits the seconds


def _parse_delay(match: re.Match[str]) -> float:
    terms = re.findall(r"(\d+(?:\.\d+)?) ?(ms|mil|[dhms])", match[1].lower())
    if not terms:
        raise ValueError(f"the delay {match[1]!r} has no unit")
    return time.time() + sum(
        float(number) * _SECONDS_PER_UNIT[unit.replace("mil", "ms")] for number, unit in terms
    )


def _parse_timestamp(match: re.Match[str]) -> float:
    zone = match["zone"] or ""
    reset_time = datetime.fromisoformat(f"{match['date']}T{match['time']}")
    if zone:
        offset = datetime.strptime(zone.upper().replace("UTC", "Z"), "%z").tzinfo
    else:  # only Zhipu omits the zone
        offset = timezone(timedelta(hours=_ZHIPU_UTC_OFFSET_HOURS))
    return reset_time.replace(tzinfo=offset).timestamp()


def _parse_clock_time(match: re.Match[str]) -> float:
    """Return the next time that has the fields in `match`. The default zone is the local one."""
    zone: tzinfo | None = ZoneInfo(match["zone"]) if match["zone"] else None
    now = datetime.fromtimestamp(time.time(), zone)
    hour = int(match["hour"]) % 12 + (12 if match["period"].lower() == "p" else 0)
    reset_time = now.replace(hour=hour, minute=int(match["minute"] or 0), second=0, microsecond=0)
    # A time that has only just passed refers to today; the caller then backs off.
    earliest_time = now - timedelta(minutes=10)
    if match["month"]:
        month = _MONTHS.index(match["month"].lower()) + 1
        year = int(match["year"] or now.year + (now.month - month > len(_MONTHS) // 2))
        reset_time = reset_time.replace(year=year, month=month, day=int(match["day"]))
    elif match["weekday"]:
        reset_time += timedelta((_WEEKDAYS.index(match["weekday"].lower()) - now.weekday()) % 7)
        if reset_time < earliest_time:
            reset_time += timedelta(weeks=1)
    elif reset_time < earliest_time:
        reset_time += timedelta(days=1)
    return reset_time.timestamp() + _CLOCK_ROUNDING_S


_RESET_FORMATS = (
    # "resets_at": 1799509474 in the body of ChatGPT's error; "limit reached|1799509474" (Claude)
    (r"""(?:resets_?at\\?["']?: ?|limit reached\|)(\d{10})\b""", lambda match: float(match[1])),
    # "try again in 1h 2m" (OpenAI, pi); "retry in 3.5s" and "retryDelay": "34s" (Gemini)
    (
        r"""(?:(?:again|retry|resets?) (?:in|after) ~?|retryDelay\\?["']?: ?\\?["'])"""
        r"((?:\d{1,9}(?:\.\d{1,12})? ?[a-z]{1,12},? ?(?:and )?){1,5})",
        _parse_delay,
    ),
    # "regain access on 2027-02-01 at 00:00 UTC" (Anthropic); "reset at 2027-01-09 18:48:34" (Zhipu)
    (
        r"(?:(?:again|access|resets?) (?:at |on )?|将在 ?)(?P<date>\d{4}-\d\d-\d\d)(?:T| at | )"
        r"(?P<time>\d\d:\d\d(?::\d\d)?)(?:\.\d+)? ?(?P<zone>UTC|Z|[+-]\d\d:?\d\d)?",
        _parse_timestamp,
    ),
    # "again at Jan 9th, 2027 3:05 PM" (Codex); "resets Jan 11, 8am (Asia/Tokyo)" (Claude Code)
    (
        r"(?:again|resets?) (?:at |on )?"
        rf"(?:(?P<weekday>{'|'.join(_WEEKDAYS)})[a-z]*,? )?"
        rf"(?:(?P<month>{'|'.join(_MONTHS)})[a-z]* (?P<day>\d\d?)(?:st|nd|rd|th)?,? "
        r"(?:(?P<year>\d{4}),? )?)?(?:at )?"
        r"(?P<hour>\d\d?)(?::(?P<minute>\d\d))?\s?(?P<period>[ap])m\b(?: \((?P<zone>[\w/+-]+)\))?",
        _parse_clock_time,
    ),
)


def parse_reset_time(message: str, retry_after: str = "") -> float | None:
    """Return the Unix time at which a limit resets, or None if no valid time is stated.

    `retry_after` is the HTTP header of that name, in seconds or as a date. It takes precedence
    over `message`.
    """
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after):
        return time.time() + float(retry_after)
    if retry_after:
        with suppress(ValueError, OverflowError):
            date = parsedate_to_datetime(retry_after[:_MAX_SCANNED_CHARS])
            return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    for pattern, parse_match in _RESET_FORMATS:
        if match := re.search(pattern, message[:_MAX_SCANNED_CHARS], re.IGNORECASE):
            with suppress(ValueError, LookupError, OverflowError, OSError):
                return parse_match(match)
    return None


# Prices

_TOKENS_PER_PRICE_UNIT = 1_000_000
_PRICE_CACHE_TTL_S = 3600  # some prices depend on the date or the time of day
_FAILED_LOOKUP_TTL_S = 10


class TokenUsage(NamedTuple):
    """Token counts in disjoint categories."""

    input: int = 0
    output: int = 0  # including reasoning
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0  # Anthropic bills a cache entry that lasts an hour at a higher rate

    @property
    def total(self) -> int:
        return sum(self)


class PriceTier(NamedTuple):
    """The rates for a request with more than `start_tokens` of input."""

    start_tokens: int
    rates: list[float]  # US dollars for a million tokens, for each field of `TokenUsage`


class Price(NamedTuple):
    tiers: list[PriceTier]  # ascending, starting at 0

    def compute_cost(self, usage: TokenUsage, *, is_single_call: bool = True) -> float:
        """Return the cost of `usage` in US dollars. A sum of calls gets the first tier's rates."""
        rates = self.tiers[0].rates
        for tier in self.tiers if is_single_call else ():
            if usage.total - usage.output > tier.start_tokens:
                rates = tier.rates
        cost = sum(count * rate for count, rate in zip(usage, rates, strict=True))
        return cost / _TOKENS_PER_PRICE_UNIT


def build_price_tier(start_tokens: int, *rates: float | None) -> PriceTier:
    """Return a tier from `rates`, in the order of `TokenUsage`. A cache rate may be None."""
    input_rate, output_rate, read_rate, write_rate, write_1h_rate = rates
    input_rate = input_rate or 0
    read_rate = input_rate if read_rate is None else read_rate
    write_rate = input_rate if write_rate is None else write_rate
    write_1h_rate = write_rate if write_1h_rate is None else write_1h_rate
    return PriceTier(
        start_tokens, [input_rate, output_rate or 0, read_rate, write_rate, write_1h_rate]
    )


class _CachedPrice(NamedTuple):
    price: Price | None
    expires_at: float  # on the monotonic clock


_cached_prices: dict[tuple[str, str], _CachedPrice] = {}


@cache
def _get_lookup_lock() -> Semaphore:
    return Semaphore()


def find_price(model_name: str, provider: str = "") -> Price | None:
    """Return the price of `model_name` in the table of genai-prices, or None if it has none.

    The table is loaded in a child process, so that the caller does not grow by its size. This
    function therefore yields to other greenlets, unless the result is cached.
    """
    if not model_name:
        return None
    key = (model_name, provider)
    if not _is_price_cached(key):
        with _get_lookup_lock():  # hops that start together share one lookup
            if not _is_price_cached(key):
                _cached_prices[key] = _run_price_lookup(key)
    return _cached_prices[key].price


def _is_price_cached(key: tuple[str, str]) -> bool:
    return key in _cached_prices and _cached_prices[key].expires_at > time.monotonic()


def _run_price_lookup(key: tuple[str, str]) -> _CachedPrice:
    try:
        argv = build_python_command("swarm_streams")
        result = run_command(argv, os.environ, stdin=json.dumps(key).encode())
        tiers = [PriceTier(*tier) for tier in json.loads(result.stdout)]
    except SwarmError, OSError, ValueError:
        earlier_price = _cached_prices[key].price if key in _cached_prices else None
        return _CachedPrice(earlier_price, time.monotonic() + _FAILED_LOOKUP_TTL_S)
    return _CachedPrice(Price(tiers) if tiers else None, time.monotonic() + _PRICE_CACHE_TTL_S)


def _find_table_entry(model_name: str, provider: str) -> ModelPrice | None:
    """Try `provider` first. It may be the user's own name for an endpoint, which no table has."""
    model_name = model_name.removesuffix("[1m]")  # Claude Code's suffix for a long context
    prefix, _, bare_name = model_name.rpartition("/")
    candidates = [(model_name, provider)] if provider else []
    for name, provider_id in [*candidates, (bare_name, prefix), (model_name, ""), (bare_name, "")]:
        with suppress(LookupError):
            return calc_price(Usage(), name, provider_id=provider_id or None).model_price
    return None


def _list_price_tiers(entry: ModelPrice) -> list[PriceTier]:
    prices = [getattr(entry, f"{category}_mtok") for category in TokenUsage._fields]
    if all(price is None for price in prices):
        return []  # the table lists the model without a price for tokens

    def get_rate(price: TieredPrices | float | None, start_tokens: int) -> float | None:
        if not isinstance(price, TieredPrices):
            return None if price is None else float(price)
        reached_rates = [tier.price for tier in price.tiers if tier.start <= start_tokens]
        return float(reached_rates[-1] if reached_rates else price.base)

    tiered_prices = [price for price in prices if isinstance(price, TieredPrices)]
    starts = {0, *(tier.start for price in tiered_prices for tier in price.tiers)}
    return [
        build_price_tier(start, *(get_rate(price, start) for price in prices))
        for start in sorted(starts)
    ]


def main() -> None:
    """Read `[model_name, provider]` as JSON from stdin, and print the model's price tiers."""
    entry = _find_table_entry(*json.load(sys.stdin))
    json.dump(_list_price_tiers(entry) if entry else [], sys.stdout)


# Streams and session files

# In a session's directory: a hook of Gemini CLI appends {"finishReason": ...} for each response.
FINISH_REASONS_FILE = "finish_reasons.jsonl"
MAX_RECORD_BYTES = 8 * 2**20
_MAX_RECORD_CONTAINERS = 200_000  # bounds the time and memory needed to decode one record
_MAX_LIST_ITEMS = 1000
_MAX_NUMBER = 10**12
_MAX_NAME_CHARS = 200
_MAX_PENDING_CALLS = 200
_SESSION_ID_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}"  # it is used in paths and arguments
_GUARD_DENIAL = "Denied by onlyne-swarm:"  # in the error of a call that our own hook rejects
_TRUNCATED_MESSAGE = "the response was truncated at the model's output token limit"


# Events


class EventKind(StrEnum):
    # Shown in a transcript
    MESSAGE = auto()
    MESSAGE_DELTA = auto()  # a fragment of a streamed message
    TOOL_CALL = auto()
    TOOL_OUTPUT = auto()
    ERROR = auto()
    DENIED = auto()
    # Only used to compute the outcome and the spend
    FINAL_MESSAGE = auto()  # unless a tool call follows
    USAGE = auto()  # of one model call
    TOTAL_USAGE = auto()  # of all calls so far, for each model
    RESPONSE_END = auto()  # its text, if any, says why the latest response is incomplete
    QUOTA = auto()
    COST_CAP = auto()  # the agent stopped at the limit on its command line


class ModelUsage(NamedTuple):
    tokens: TokenUsage
    cost_usd: float | None = None  # as the agent reports it
    model: str = ""
    provider: str = ""


class OutputEvent(NamedTuple):
    """One event in an agent's stream, in a form that is common to all agents."""

    kind: EventKind
    text: str = ""
    usage: tuple[ModelUsage, ...] = ()
    call_id: str = ""  # set if several USAGE events may describe the same model call
    provider_error: ProviderErrorKind | None = None
    reset_at: float | None = None
    quota: QuotaStatus | None = None


type Events = Iterator[OutputEvent]


class Record:
    """A JSON object from an agent. A getter returns its empty value for a field of another type."""

    __slots__ = ("fields",)

    def __init__(self, value: object) -> None:
        self.fields: dict[str, object] = value if isinstance(value, dict) else {}

    @staticmethod
    def decode(data: bytes | str) -> Record:
        """Return the object in `data`, or an empty record if there is none."""
        if isinstance(data, bytes):
            data = data.decode(errors="replace")
        if data.count("{") + data.count("[") > _MAX_RECORD_CONTAINERS:
            return Record(None)
        try:
            return Record(json.loads(data))
        except ValueError, RecursionError:
            return Record(None)

    def __getitem__(self, key: str) -> Record:
        return Record(self.fields.get(key))

    def is_true(self, key: str) -> bool:
        return self.fields.get(key) is True

    def get_text(self, key: str) -> str:
        value = self.fields.get(key)
        return replace_surrogates(value) if isinstance(value, str) else ""

    def get_name(self, key: str) -> str:
        """Return an identifier, whose length is bounded because it is kept."""
        return self.get_text(key)[:_MAX_NAME_CHARS]

    def get_number(self, key: str) -> float | None:
        """Return a finite, non-negative number, or None."""
        value = self.fields.get(key)
        if isinstance(value, int | float) and not isinstance(value, bool):
            return value if 0 <= value <= _MAX_NUMBER else None
        return None

    def get_count(self, key: str) -> int:
        return int(self.get_number(key) or 0)

    def list_items(self, key: str) -> list[object]:
        value = self.fields.get(key)
        return value[:_MAX_LIST_ITEMS] if isinstance(value, list) else []

    def list_records(self, key: str) -> list[Record]:
        return list(map(Record, self.list_items(key)))

    def list_texts(self, key: str) -> list[str]:
        return [replace_surrogates(item) for item in self.list_items(key) if isinstance(item, str)]

    def list_keys(self) -> list[str]:
        return list(self.fields)[:_MAX_LIST_ITEMS]

    def get_content(self, key: str = "content") -> str:
        """Return a field that is either text or a list of blocks with text."""
        blocks = self.list_records(key)
        return self.get_text(key) or "".join(block.get_text("text") for block in blocks)

    def format_field(self, key: str) -> str:
        """Return a field of any type as text."""
        value = self.fields.get(key)
        if value is None or isinstance(value, str):
            return self.get_text(key)
        try:
            return replace_surrogates(json.dumps(value, ensure_ascii=False))
        except RecursionError:
            return ""


def _describe_call(record: Record, name_key: str, arguments_key: str) -> str:
    arguments = record[arguments_key].get_text("command") or record.format_field(arguments_key)
    return f"{record.get_name(name_key)} {arguments}"


def _build_error_event(
    message: str, http_status: int = 0, error_name: str = "", retry_after: str = ""
) -> OutputEvent:
    """Classify an agent's error. `retry_after` is the value of the HTTP header of that name."""
    details = f"{message[:1000]} {error_name}".strip() if error_name else message
    provider_error = classify_provider_error(details, http_status)
    reset_at = parse_reset_time(details, retry_after) if provider_error else None
    if http_status and str(http_status) not in message:
        message = f"{http_status}: {message}"
    return OutputEvent(EventKind.ERROR, message, provider_error=provider_error, reset_at=reset_at)


def _build_usage_event(usage: ModelUsage, call_id: str = "") -> OutputEvent:
    return OutputEvent(EventKind.USAGE, usage=(usage,), call_id=call_id)


def _split_cached_input(
    input_tokens: int, output_tokens: int, cache_read_tokens: int, cache_write_tokens: int = 0
) -> TokenUsage:
    """Convert counts in which `input_tokens` includes both kinds of cached tokens."""
    cache_read_tokens = min(cache_read_tokens, input_tokens)
    cache_write_tokens = min(cache_write_tokens, input_tokens - cache_read_tokens)
    uncached_tokens = input_tokens - cache_read_tokens - cache_write_tokens
    return TokenUsage(uncached_tokens, output_tokens, cache_read_tokens, cache_write_tokens)


def _find_most_used_window(windows: list[QuotaStatus]) -> Events:
    if windows:
        window = max(windows, key=lambda window: (window.percent, window.reset_at or 0))
        yield OutputEvent(EventKind.QUOTA, quota=window)


# Sources

_CHUNK_BYTES = 2**16
_MTIME_RESOLUTION_S = 2


def open_agent_file(path: str) -> BinaryIO:
    """Open a file that an agent controls. One that is missing, special or forbidden is empty."""
    if stat_regular_file(path):
        # The agent may replace it with a FIFO at any time.
        with suppress(FileNotFoundError, PermissionError):
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            if stat.S_ISREG(os.fstat(fd).st_mode):
                return open(fd, "rb")
            os.close(fd)
    return io.BytesIO()


class Batch(NamedTuple):
    events: list[OutputEvent]
    is_earlier: bool  # an earlier launch of the session has counted these events


class EventSource:
    """A growing file of records, which is read incrementally."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.position = 0
        self.earlier_position = 0  # where the previous launch stopped reading

    def read_batches(self) -> Iterator[Batch]:
        """Yield what is new, in parts of bounded size. The caller may stop after any part."""
        raise NotImplementedError


class JsonLinesSource(EventSource):
    def __init__(self, path: str, parse_line: Callable[[bytes], list[OutputEvent]]) -> None:
        super().__init__(path)
        self._parse_line = parse_line
        self._read_size_bytes = 0
        self._is_in_oversized_line = False

    @override
    def read_batches(self) -> Iterator[Batch]:
        status = stat_regular_file(self.path)
        if status is None or status.st_size == self._read_size_bytes:
            return
        if status.st_size < self.position:  # the file was rewritten
            self.position = 0
            self.earlier_position = 0
        # The size is not read again, so a fast writer cannot keep the caller here.
        while self.position < status.st_size:
            is_earlier = self.position < self.earlier_position
            limit_bytes = self.earlier_position - self.position if is_earlier else _CHUNK_BYTES
            lines = self._read_lines(min(limit_bytes, _CHUNK_BYTES))
            if lines is None:
                break
            records = (line for line in lines if line.startswith(b"{"))
            yield Batch([event for line in records for event in self._parse_line(line)], is_earlier)
        self._read_size_bytes = status.st_size

    def _read_lines(self, size_bytes: int) -> list[bytes] | None:
        """Read `size_bytes` and the rest of the last line. Return None if no line is complete."""
        with open_agent_file(self.path) as file:
            file.seek(self.position)
            chunk = file.read(size_bytes - 1) + file.readline(MAX_RECORD_BYTES)
        *lines, incomplete_line = chunk.split(b"\n")
        is_oversized = len(incomplete_line) >= MAX_RECORD_BYTES
        if not lines and not is_oversized:
            return None
        self.position += len(chunk) if is_oversized else len(chunk) - len(incomplete_line)
        skipped_count = int(self._is_in_oversized_line)
        self._is_in_oversized_line = is_oversized
        return lines[skipped_count:]


# The interface


class StreamParser:
    """Parses one launch's stream. This base class is for an argv agent, which has no records."""

    type_key = "type"
    fragment_prefix_pattern = b""  # in stdout, it precedes each JSON string of a streamed message
    has_session_totals = False  # TOTAL_USAGE includes the earlier launches of the session
    needs_price_table = False  # USAGE never has a cost, so the price table is always needed

    def __init__(self) -> None:
        self.session_id = ""  # as the stream reports it
        self.model = ""  # the main model, if the agent names it before its first call
        self.provider = ""
        self._session_path = ""
        self._pending_calls: dict[str, str] = {}

    def parse_line(self, line: bytes) -> list[OutputEvent]:
        """Return the events in `line`. A line that is not a record counts as plain tool output."""
        record = Record.decode(line)
        if record_type := record.get_name(self.type_key):
            return list(self._parse_record(record_type, record))
        if not line.strip():
            return []
        return [OutputEvent(EventKind.TOOL_OUTPUT, line.decode(errors="replace"))]

    def list_session_files(self, session: AgentSession) -> list[str]:
        """Return the files of `session` and its sub-agents that hold usage, the main one first."""
        return []

    def open_session_file(self, path: str, session: AgentSession) -> EventSource:
        return JsonLinesSource(
            path, lambda line: list(self._parse_session_record(Record.decode(line)))
        )

    def decode_http_status(self, exit_status: int) -> int | None:
        """Return the provider's HTTP status, if the agent encodes one in `exit_status`."""
        return None

    def find_model_name(
        self, model_name: str, provider: str, state_directory: str, env: Mapping[str, str]
    ) -> str | None:
        """Return the model that the agent will call, given the template's `model_name`.

        Return None if it will choose among its vendor's current models, and "" if it is unknown.
        """
        return model_name

    def _parse_record(self, record_type: str, record: Record) -> Events:
        yield from ()

    def _parse_session_record(self, record: Record) -> Events:
        yield from ()

    def _set_session_id(self, session_id: str) -> None:
        if not self.session_id and re.fullmatch(_SESSION_ID_PATTERN, session_id):
            self.session_id = session_id

    def _find_session_path(self, directory: str, pattern: str) -> str:
        """Return the main session file, which matches `pattern`, or "" if it does not exist yet."""
        if not self._session_path:
            self._session_path = max(_find_files(directory, pattern), default="")
        return self._session_path

    def _start_call(self, call_id: str, description: str) -> OutputEvent:
        """Return the event of a tool call, and keep its `description` until its result arrives."""
        if len(self._pending_calls) >= _MAX_PENDING_CALLS:
            del self._pending_calls[next(iter(self._pending_calls))]
        self._pending_calls[call_id] = description
        return OutputEvent(EventKind.TOOL_CALL, description)

    def _end_call(self, call_id: str, *, is_denied: bool) -> Events:
        description = self._pending_calls.pop(call_id, "")
        if is_denied and description:
            yield OutputEvent(EventKind.DENIED, description)


def _find_files(directory: str, pattern: str) -> list[str]:
    return glob.glob(f"{glob.escape(directory)}/{pattern}", recursive=True)


# pi


class PiParser(StreamParser):
    """Parses pi's JSON events, and its session file, which is the stream of pi-onlyne."""

    fragment_prefix_pattern = rb'"delta": ?'

    @override
    def _parse_record(self, record_type: str, record: Record) -> Events:
        match record_type:
            case "session":
                self._set_session_id(record.get_text("id"))
            case "message_end" | "message":
                yield from self._parse_message(record["message"])
            case "compaction_end":
                yield from self._parse_usage(record["result"])
            case "compaction":
                yield from self._parse_usage(record)
            case _:
                yield from self._parse_session_record(record)

    @override
    def list_session_files(self, session: AgentSession) -> list[str]:
        session_id = glob.escape(self.session_id or session.session_id)
        path = self._find_session_path(session.directory, f"*_{session_id}.jsonl")
        return [path] if path else []

    @override
    def _parse_session_record(self, record: Record) -> Events:
        """Yield the usage that has no JSON event, such as that of cache warming."""
        if record.get_name("type") in ("usage", "branch_summary"):
            yield from self._parse_usage(record, record.get_name("id"))

    def _parse_message(self, message: Record) -> Events:
        text = message.get_content()
        role = message.get_name("role")
        if role == "toolResult":
            yield OutputEvent(EventKind.TOOL_OUTPUT, text)
            is_denied = message.is_true("isError") and text.startswith(_GUARD_DENIAL)
            yield from self._end_call(message.get_name("toolCallId"), is_denied=is_denied)
            yield from self._parse_usage(message)  # of a tool that calls a model
        if role != "assistant":
            return
        stop_reason = message.get_name("stopReason")
        if text or stop_reason != "error":
            yield OutputEvent(EventKind.MESSAGE, text)
        for block in message.list_records("content"):
            if block.get_name("type") == "toolCall":
                description = _describe_call(block, "name", "arguments")
                yield self._start_call(block.get_name("id"), description)
        yield from self._parse_usage(message)
        match stop_reason:
            case "stop":
                yield OutputEvent(EventKind.FINAL_MESSAGE, text)
            case "length":
                yield OutputEvent(EventKind.ERROR, _TRUNCATED_MESSAGE)
            case "error":
                error_text = message.get_text("errorMessage") or "the model call failed"
                yield _build_error_event(error_text)

    def _parse_usage(self, owner: Record, call_id: str = "") -> Events:
        usage = owner["usage"]
        tokens = TokenUsage(*map(usage.get_count, ("input", "output", "cacheRead", "cacheWrite")))
        cost_usd = usage["cost"].get_number("total") or None  # pi reports an unknown price as 0
        if tokens.total or cost_usd:
            self.model = owner.get_name("model") or self.model
            provider = owner.get_name("provider")
            yield _build_usage_event(ModelUsage(tokens, cost_usd, self.model, provider), call_id)


# Claude Code


class ClaudeParser(StreamParser):
    """The stream has a call's output count at its start; the session file has the final one."""

    # Only with --include-partial-messages in `agent_args`.
    fragment_prefix_pattern = rb'_delta","(?:text|thinking|partial_json)":'
    has_session_totals = True
    needs_price_table = True

    def __init__(self) -> None:
        super().__init__()
        self._answers: list[str] = []
        self._api_error: OutputEvent | None = None  # until a result ends its turn

    @override
    def _parse_record(self, record_type: str, record: Record) -> Events:
        match record_type:
            case "system" if record.get_name("subtype") == "init":
                self._set_session_id(record.get_text("session_id"))
                self.model = record.get_name("model")
            case "system" if record.get_name("subtype") == "permission_denied":
                yield from self._end_call(record.get_name("tool_use_id"), is_denied=True)
            case "assistant":
                yield from self._parse_assistant_record(record)
            case "user":
                for block in record["message"].list_records("content"):
                    if block.get_name("type") == "tool_result":
                        yield OutputEvent(EventKind.TOOL_OUTPUT, block.get_content())
                        yield from self._end_call(block.get_name("tool_use_id"), is_denied=False)
            case "rate_limit_event":
                yield from self._parse_rate_limit(record["rate_limit_info"])
            case "result":
                yield from self._parse_result(record)

    @override
    def list_session_files(self, session: AgentSession) -> list[str]:
        session_id = glob.escape(self.session_id or session.session_id)
        for directory in (session.directory, session.state_directory):  # the first, if isolated
            path = self._find_session_path(directory, f"projects/*/{session_id}.jsonl")
        if not path:
            return []
        return [path, *_find_files(path.removesuffix(".jsonl"), "subagents/**/*.jsonl")]

    @override
    def _parse_session_record(self, record: Record) -> Events:
        match record.get_name("type"):
            case "assistant":
                yield from self._parse_usage(record["message"])
            case "cost-state":  # also written after SIGTERM, when the stream gets no result
                yield self._parse_totals(record, "totalCostUSD")

    def _parse_assistant_record(self, record: Record) -> Events:
        message = record["message"]
        if error_name := record.get_name("error"):
            http_status = record.get_count("api_error_status")
            if http_status == 403:
                error_name = ""  # Claude Code names every 403 an authentication failure
            event = _build_error_event(message.get_content(), http_status, error_name)
            if record.get_name("parent_tool_use_id"):  # the main agent continues
                yield OutputEvent(EventKind.TOOL_OUTPUT, event.text)
            else:
                self._api_error = event
                yield event
            return
        yield OutputEvent(EventKind.MESSAGE, message.get_content())
        for block in message.list_records("content"):
            if block.get_name("type") == "tool_use":
                yield self._start_call(block.get_name("id"), _describe_call(block, "name", "input"))
        yield from self._parse_usage(message)

    def _parse_usage(self, message: Record) -> Events:
        tokens = self._count_tokens(message["usage"])
        if tokens.total:
            usage = ModelUsage(tokens, model=message.get_name("model"))
            yield _build_usage_event(usage, message.get_name("id"))

    def _count_tokens(self, usage: Record) -> TokenUsage:
        written_tokens = usage.get_count("cache_creation_input_tokens")
        written_1h_tokens = min(
            usage["cache_creation"].get_count("ephemeral_1h_input_tokens"), written_tokens
        )
        return TokenUsage(
            input=usage.get_count("input_tokens"),
            output=usage.get_count("output_tokens"),
            cache_read=usage.get_count("cache_read_input_tokens"),
            cache_write=written_tokens - written_1h_tokens,
            cache_write_1h=written_1h_tokens,
        )

    def _parse_totals(self, record: Record, cost_key: str) -> OutputEvent:
        """`modelUsage` covers sub-agents and compaction, and `usage` only one turn."""
        keys = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
        models = [record["modelUsage"][name] for name in record["modelUsage"].list_keys()]
        tokens = TokenUsage(*(sum(model.get_count(key) for model in models) for key in keys))
        usage = ModelUsage(
            tokens if models else self._count_tokens(record["usage"]),
            record.get_number(cost_key) or None,
        )
        return OutputEvent(EventKind.TOTAL_USAGE, usage=(usage,))

    def _parse_rate_limit(self, info: Record) -> Events:
        is_overage = info.is_true("isUsingOverage")
        if is_overage or info.get_name("status") == "rejected":
            quota = QuotaStatus(100, info.get_number("resetsAt"), is_overage)
            yield OutputEvent(EventKind.QUOTA, quota=quota)
            return
        windows = info["unifiedWindows"]
        yield from _find_most_used_window(
            [
                QuotaStatus(round(100 * share, 6), window.get_number("resetsAt"), False)
                for window in (info, *(windows[name] for name in windows.list_keys()))
                if (share := window.get_number("utilization")) is not None
            ]
        )

    def _parse_result(self, record: Record) -> Events:
        for denial in record.list_records("permission_denials"):
            yield OutputEvent(EventKind.DENIED, _describe_call(denial, "tool_name", "tool_input"))
        yield self._parse_totals(record, "total_cost_usd")
        text = record.get_text("result")
        subtype = record.get_name("subtype")
        if not record.is_true("is_error"):
            # The end of each background task starts another turn. Its reply may be a mere
            # acknowledgement, or the real answer after a sub-agent, so every reply is kept.
            if text.strip() and text not in self._answers and len(self._answers) < _MAX_LIST_ITEMS:
                self._answers.append(text)
            yield OutputEvent(EventKind.FINAL_MESSAGE, "\n\n".join(self._answers))
        elif self._api_error and record.get_name("terminal_reason") == "api_error":
            yield self._api_error
        else:
            if subtype == "error_max_budget_usd":
                yield OutputEvent(EventKind.COST_CAP)
            text = text or "; ".join(record.list_texts("errors")) or subtype
            yield _build_error_event(text, record.get_count("api_error_status"))
        self._api_error = None


# Codex

_SECONDS_PER_DAY = 86400
_MAX_SESSION_AGE_DAYS = 366


class CodexParser(StreamParser):
    """The stream has usage only for a completed turn of the main thread; session files have all."""

    has_session_totals = True
    needs_price_table = True

    # The sandbox reports no denial: the command only fails with EROFS or EPERM.
    _SANDBOX_ERROR_PATTERN = r"Read-only file system|Operation not permitted"
    _FAILED_OUTPUT_PATTERN = r"(?m)^(?:Process exited with code|Exit code:) [1-9]"
    _REJECTION_PATTERN = r"patch rejected|approval policy is|exec_command failed.*Rejected\("

    def __init__(self) -> None:
        super().__init__()
        self._directory_mtimes: dict[str, float] = {}
        self._is_own_file: dict[str, bool | None] = {}  # None until its first line is complete
        self._own_files: list[str] = []

    @override
    def _parse_record(self, record_type: str, record: Record) -> Events:
        item = record["item"]
        match record_type:
            case "thread.started":
                self._set_session_id(record.get_text("thread_id"))
            case "turn.completed":
                yield self._parse_totals(record["usage"])
            case "turn.failed":
                yield _build_error_event(record["error"].get_text("message") or "the turn failed")
            case "item.started" if item.get_name("type") == "command_execution":
                yield OutputEvent(EventKind.TOOL_CALL, self._describe_command(item))
            case "item.completed":
                yield from self._parse_completed_item(item)

    def _parse_completed_item(self, item: Record) -> Events:
        match item_type := item.get_name("type"):
            case "agent_message":
                yield OutputEvent(EventKind.MESSAGE, item.get_text("text"))
                yield OutputEvent(EventKind.FINAL_MESSAGE, item.get_text("text"))
            case "command_execution":
                output = item.get_text("aggregated_output")
                yield OutputEvent(EventKind.TOOL_OUTPUT, output)
                if item.get_name("status") == "declined" or (
                    item.get_count("exit_code") and re.search(self._SANDBOX_ERROR_PATTERN, output)
                ):
                    yield OutputEvent(EventKind.DENIED, self._describe_command(item))
            case "file_change" | "mcp_tool_call" | "web_search" | "collab_tool_call":
                arguments = "".join(map(item.format_field, ("changes", "tool", "query")))
                yield OutputEvent(EventKind.TOOL_CALL, f"{item_type} {arguments}")

    def _describe_command(self, item: Record) -> str:
        """Return the command as the model wrote it, without the shell that Codex adds."""
        command = item.get_text("command")
        if len(command) < _CHUNK_BYTES:  # `shlex` is too slow for more
            with suppress(ValueError):
                match shlex.split(command):
                    case [_, "-c" | "-lc", script]:
                        command = script
        return f"shell {command}"

    def _count_tokens(self, usage: Record) -> TokenUsage:
        keys = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")
        return _split_cached_input(*map(usage.get_count, keys))

    def _parse_totals(self, usage: Record) -> OutputEvent:
        totals = ModelUsage(self._count_tokens(usage), provider=self.provider)
        return OutputEvent(EventKind.TOTAL_USAGE, usage=(totals,))

    @override
    def list_session_files(self, session: AgentSession) -> list[str]:
        for directory in self._list_day_directories(session):
            with suppress(OSError):
                self._scan_directory(directory)
        for path in [path for path, is_own in self._is_own_file.items() if is_own is None]:
            with open_agent_file(path) as file:
                first_line = file.readline(MAX_RECORD_BYTES)
            if first_line.endswith(b"\n"):
                metadata = Record.decode(first_line)["payload"]
                root_ids = map(metadata.get_name, ("id", "session_id"))
                self._is_own_file[path] = self.session_id in root_ids
                if self._is_own_file[path]:
                    self._own_files.append(path)
        return self._own_files

    def _list_day_directories(self, session: AgentSession) -> list[str]:
        """Return a directory for each day since the thread began, in any time zone."""
        try:  # the id is a UUIDv7, which begins with its creation time in milliseconds
            created_at = int(self.session_id.replace("-", "")[:12], 16) / 1000
        except ValueError:
            return []
        age_days = int(max(time.time() - created_at, 0) / _SECONDS_PER_DAY)
        return [
            f"{directory}/sessions/"
            + time.strftime("%Y/%m/%d", time.gmtime(created_at + day * _SECONDS_PER_DAY))
            for day in range(-1, min(age_days, _MAX_SESSION_AGE_DAYS) + 3)
            for directory in (session.directory, session.state_directory)  # the first, if isolated
        ]

    def _scan_directory(self, directory: str) -> None:
        """Note the threads in `directory` that are no older than ours, and so may belong to it."""
        mtime = os.stat(directory).st_mtime
        if self._directory_mtimes.get(directory) == mtime:
            return
        is_settled = abs(time.time() - mtime) > _MTIME_RESOLUTION_S  # a later change alters `mtime`
        for name in sorted(os.listdir(directory)):
            thread_id = name.removesuffix(".jsonl")[-len(self.session_id) :]
            if name.endswith(".jsonl") and thread_id >= self.session_id:
                self._is_own_file.setdefault(f"{directory}/{name}", None)
        if is_settled:
            self._directory_mtimes[directory] = mtime

    @override
    def _parse_session_record(self, record: Record) -> Events:
        payload = record["payload"]
        match record.get_name("type"), payload.get_name("type"):
            case "session_meta", _:
                self.provider = self.provider or payload.get_name("model_provider")
            case "turn_context", _:
                self.model = self.model or payload.get_name("model")
            case "token_usage_record", _:
                yield from self._parse_usage(payload)
            case "event_msg", "token_count":
                yield from self._parse_rate_limits(payload["rate_limits"])
            case "response_item", "function_call" | "custom_tool_call":
                command = Record.decode(payload.get_text("arguments")).get_text("cmd")
                arguments = payload.get_text("arguments") or payload.get_text("input")
                name = "shell" if command else payload.get_name("name")
                self._start_call(payload.get_name("call_id"), f"{name} {command or arguments}")
            case "response_item", "function_call_output" | "custom_tool_call_output":
                is_denied = self._is_denial(payload.get_content("output"))
                yield from self._end_call(payload.get_name("call_id"), is_denied=is_denied)

    def _is_denial(self, output: str) -> bool:
        """The stream omits a command that the sandbox denies at once, but the session has it."""
        header = output[:500]
        if re.search(self._FAILED_OUTPUT_PATTERN, header):
            return bool(re.search(self._SANDBOX_ERROR_PATTERN, output))
        first_line = header.partition("\n")[0]  # a command's own output follows a header
        return bool(re.match(self._REJECTION_PATTERN, first_line)) or _GUARD_DENIAL in first_line

    def _parse_usage(self, payload: Record) -> Events:
        thread_id = payload.get_name("thread_id")
        thread_usage = payload["thread_token_usage"]
        tokens = self._count_tokens(payload["usage"])
        usage = ModelUsage(tokens, None, payload.get_name("model"), self.provider)
        # A forked thread repeats its parent's records, and a proxy may repeat response ids.
        yield _build_usage_event(usage, f"{thread_id}:{self._count_tokens(thread_usage).total}")
        if thread_id == self.session_id:
            yield self._parse_totals(thread_usage)

    def _parse_rate_limits(self, limits: Record) -> Events:
        has_credits = limits["credits"].is_true("has_credits")
        yield from _find_most_used_window(
            [
                QuotaStatus(percent, window.get_number("resets_at"), has_credits and percent >= 100)
                for window in (limits["primary"], limits["secondary"])
                if (percent := window.get_number("used_percent")) is not None
            ]
        )

    @override
    def find_model_name(
        self, model_name: str, provider: str, state_directory: str, env: Mapping[str, str]
    ) -> str | None:
        settings = Record(None)
        path = f"{state_directory}/config.toml"
        with suppress(ValueError), open_agent_file(path) as file:
            settings = Record(tomllib.load(file))
        if model_name := model_name or settings.get_name("model"):
            return model_name
        is_openai = (provider or settings.get_name("model_provider")) in ("", "openai")
        has_login = os.path.exists(f"{state_directory}/auth.json") or "CODEX_API_KEY" in env
        return None if is_openai and has_login else ""


# Gemini CLI


class GeminiParser(StreamParser):
    """The stream has usage only in its last record; the session files have each call's."""

    fragment_prefix_pattern = rb'"role": ?"assistant", ?"content": ?'
    needs_price_table = True

    _DENIAL_TYPES = ("policy_violation", "path_not_in_workspace", "tool_not_registered")
    _FINISH_PROBLEMS: Mapping[str, str] = {
        "STOP": "",
        "FINISH_REASON_UNSPECIFIED": "",
        "MAX_TOKENS": _TRUNCATED_MESSAGE,
    }
    _MODEL_ALIAS_PATTERN = r"|auto(-.*)?|pro|flash|flash-lite"
    _NO_LOGIN_EXIT_STATUS = 41

    def __init__(self) -> None:
        super().__init__()
        self._last_error = ""

    @override
    def _parse_record(self, record_type: str, record: Record) -> Events:
        error = record["error"]
        call_id = record.get_name("tool_id")
        match record_type:
            case "init":
                self._set_session_id(record.get_text("session_id"))
                self.model = record.get_name("model")
            case "message" if record.get_name("role") == "assistant":
                yield OutputEvent(EventKind.MESSAGE_DELTA, record.get_text("content"))
            case "tool_use":
                yield self._start_call(call_id, _describe_call(record, "tool_name", "parameters"))
            case "tool_result":
                yield OutputEvent(EventKind.TOOL_OUTPUT, record.get_text("output"))
                is_denied = error.get_name("type") in self._DENIAL_TYPES
                is_denied |= _GUARD_DENIAL in error.get_text("message")
                yield from self._end_call(call_id, is_denied=is_denied)
            case "error":
                yield from self._parse_error(record)
            case "result":
                yield self._parse_totals(record["stats"])
                if record.get_name("status") != "success":
                    # For a blocked or empty reply, only the preceding record has the cause.
                    text = error.get_text("message") or self._last_error or "the run failed"
                    yield _build_error_event(text)

    def _parse_error(self, record: Record) -> Events:
        text = record.get_text("message")
        # A loop is only a warning, although it ends the run, whose result is then a success.
        if record.get_name("severity") == "error" or text.startswith("Loop detected"):
            self._last_error = text
            yield _build_error_event(text)
        else:
            yield OutputEvent(EventKind.TOOL_OUTPUT, text)

    def _count_tokens(self, counts: Record, total_key: str, input_key: str) -> TokenUsage:
        """The output is the rest of the total, because Gemini's own count omits reasoning."""
        input_tokens = counts.get_count(input_key) + counts.get_count("tool")
        output_tokens = max(counts.get_count(total_key) - input_tokens, counts.get_count("output"))
        return _split_cached_input(input_tokens, output_tokens, counts.get_count("cached"))

    def _parse_totals(self, stats: Record) -> OutputEvent:
        models = {name: stats["models"][name] for name in stats["models"].list_keys()}
        usage = tuple(
            ModelUsage(
                self._count_tokens(counts, "total_tokens", "input_tokens"),
                model=name[:_MAX_NAME_CHARS],
            )
            for name, counts in (models or {"": stats}).items()
        )
        return OutputEvent(EventKind.TOTAL_USAGE, usage=usage)

    @override
    def list_session_files(self, session: AgentSession) -> list[str]:
        session_id = self.session_id or session.session_id
        pattern = f"tmp/*/chats/session-*-{glob.escape(session_id[:8])}.jsonl"
        path = self._find_session_path(f"{session.directory}/home/.gemini", pattern)
        if not path:
            return []
        sub_agent_paths = _find_files(f"{os.path.dirname(path)}/{session_id}", "*.jsonl")
        return [path, *sub_agent_paths, f"{session.directory}/{FINISH_REASONS_FILE}"]

    @override
    def _parse_session_record(self, record: Record) -> Events:
        # If a truncated or blocked response has text, Gemini CLI reports it as a success.
        if reason := record.get_name("finishReason"):
            problem = self._FINISH_PROBLEMS.get(reason, f"the response was blocked ({reason})")
            yield OutputEvent(EventKind.RESPONSE_END, problem)
        tokens = self._count_tokens(record["tokens"], "total", "input")
        if tokens.total:
            usage = ModelUsage(tokens, model=record.get_name("model"))
            yield _build_usage_event(usage, record.get_name("id"))

    @override
    def decode_http_status(self, exit_status: int) -> int | None:
        if exit_status == self._NO_LOGIN_EXIT_STATUS:
            return 401
        # gemini passes the HTTP status to exit(), which keeps only the low byte.
        for http_status in (401, 402, 403, 429, 500, 502, 503, 504):
            if http_status % 256 == exit_status:
                return http_status
        return None

    @override
    def find_model_name(
        self, model_name: str, provider: str, state_directory: str, env: Mapping[str, str]
    ) -> str | None:
        model_name = model_name or env.get("GEMINI_MODEL", "")
        path = f"{state_directory}/settings.json"
        with suppress(SwarmError, OSError):
            if document := None if model_name else JsoncDocument.read(path, path):
                model_name = Record(document.value)["model"].get_name("name")
        return None if re.fullmatch(self._MODEL_ALIAS_PATTERN, model_name) else model_name


# opencode


def _parse_opencode_step(part: Record, part_id: str, message: Record) -> OutputEvent:
    counts = part["tokens"]
    tokens = TokenUsage(
        counts.get_count("input"),
        counts.get_count("output") + counts.get_count("reasoning"),
        *map(counts["cache"].get_count, ("read", "write")),
    )
    cost_usd = part.get_number("cost") or None  # opencode reports an unknown price as 0
    usage = ModelUsage(tokens, cost_usd, *map(message.get_name, ("modelID", "providerID")))
    return _build_usage_event(usage, part_id)


class OpencodeDatabase(EventSource):
    """The model calls of a session and its descendants. The position is a row id of `part`."""

    _BATCH_ROWS = 200
    _MAX_QUERY_INSTRUCTIONS = 5_000_000  # the query blocks the event loop
    _QUERY = """
        WITH RECURSIVE tree(id) AS (
            VALUES (:session_id)
            UNION SELECT session.id FROM session JOIN tree ON session.parent_id = tree.id
        )
        SELECT part.rowid, CAST(part.id AS TEXT), CAST(part.data AS TEXT), CAST(message.data AS TEXT)
        FROM part JOIN message ON message.id = part.message_id
        WHERE part.session_id IN tree AND part.rowid > :position
            AND part.data LIKE '%"type":"step-finish"%'
        ORDER BY part.rowid LIMIT :row_count
    """

    def __init__(self, path: str, session_id: str) -> None:
        super().__init__(path)
        self._session_id = session_id
        self._real_path = os.path.realpath(path)
        self._read_version: object = None
        # The index of a write-ahead log is shared memory, which another host must not touch.
        is_shared = is_networked(os.path.dirname(self._real_path))
        self._uri = f"file:{quote(os.fsencode(self._real_path))}?mode=ro&immutable={int(is_shared)}"

    @override
    def read_batches(self) -> Iterator[Batch]:
        statuses = [stat_regular_file(self._real_path + suffix) for suffix in ("", "-wal")]
        version = [status and (status.st_size, status.st_mtime_ns) for status in statuses]
        if statuses[0] is None or version == self._read_version:
            return
        self.position = max(self.position, self.earlier_position)
        with suppress(sqlite3.Error):  # the database is busy, so the next call tries again
            while rows := self._select_steps():
                self.position = rows[-1][0]
                events = [
                    _parse_opencode_step(Record.decode(part), part_id, Record.decode(message or ""))
                    for _, part_id, part, message in rows
                ]
                yield Batch(events, is_earlier=False)
            # A commit becomes visible only after its last write, so a recent version is read again.
            newest_mtime = max(status.st_mtime for status in statuses if status)
            if abs(time.time() - newest_mtime) > _MTIME_RESOLUTION_S:
                self._read_version = version

    def _select_steps(self) -> list[tuple[int, str, str, str | None]]:
        parameters = {
            "session_id": self._session_id,
            "position": self.position,
            "row_count": self._BATCH_ROWS,
        }
        with closing(sqlite3.connect(self._uri, timeout=0, uri=True)) as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            database.set_progress_handler(lambda: True, self._MAX_QUERY_INSTRUCTIONS)
            return database.execute(self._QUERY, parameters).fetchall()


class OpencodeParser(StreamParser):
    """The stream omits sub-agents, whose sessions are in the database."""

    _DENIAL_PREFIXES = ("The user has specified a rule", "The user rejected")

    @override
    def _parse_record(self, record_type: str, record: Record) -> Events:
        self._set_session_id(record.get_text("sessionID"))
        part = record["part"]
        match record_type:
            case "text":
                yield OutputEvent(EventKind.MESSAGE, part.get_text("text"))
                yield OutputEvent(EventKind.FINAL_MESSAGE, part.get_text("text"))
            case "tool_use":
                yield from self._parse_tool_call(part)
            case "step_finish":
                yield _parse_opencode_step(part, part.get_name("id"), Record(None))
                match part.get_name("reason"):
                    case "length":
                        yield OutputEvent(EventKind.ERROR, _TRUNCATED_MESSAGE)
                    case "content-filter":
                        yield OutputEvent(EventKind.ERROR, "a content filter blocked the response")
            case "error":
                error_name = record["error"].get_name("name")
                details = record["error"]["data"]
                yield _build_error_event(
                    details.get_text("message") or error_name or "the run failed",
                    details.get_count("statusCode"),
                    f"{error_name} {details.get_text('responseBody')}",
                    details["responseHeaders"].get_name("retry-after"),
                )

    def _parse_tool_call(self, part: Record) -> Events:
        state = part["state"]
        description = _describe_call(Record(state.fields | part.fields), "tool", "input")
        error_text = state.get_text("error")
        yield OutputEvent(EventKind.TOOL_CALL, description)
        yield OutputEvent(EventKind.TOOL_OUTPUT, state.get_text("output") or error_text)
        if error_text.startswith(self._DENIAL_PREFIXES) or _GUARD_DENIAL in error_text:
            yield OutputEvent(EventKind.DENIED, description)

    @override
    def list_session_files(self, session: AgentSession) -> list[str]:
        return [f"{session.directory}/opencode.db"] if self.session_id else []

    @override
    def open_session_file(self, path: str, session: AgentSession) -> EventSource:
        return OpencodeDatabase(path, self.session_id)


# Built-in agents


class ProgressParser(StreamParser):
    """Parses progress.jsonl of `llm`, `steps` or a custom executor."""

    type_key = "kind"

    @override
    def _parse_record(self, record_type: str, record: Record) -> Events:
        match record_type:
            case "start":
                self.model = record.get_name("model")
            case "usage":
                yield _build_usage_event(self._parse_usage(record))
            case "step":
                yield OutputEvent(EventKind.TOOL_CALL, " ".join(record.list_texts("command")))
            case "tool":
                yield OutputEvent(EventKind.TOOL_CALL, _describe_call(record, "tool", "args"))
                yield OutputEvent(EventKind.TOOL_OUTPUT, record.format_field("brief"))
            case "output" | "final":
                text = record.format_field("text") or record.format_field("content")
                yield OutputEvent(EventKind.MESSAGE, text)
            case "handoff":
                text = record.get_text("text") or "The job reached its context budget."
                yield OutputEvent(EventKind.MESSAGE, text)
            case "error" if record.is_true("from_service"):
                yield _build_error_event(
                    record.format_field("error"),
                    record.get_count("status"),
                    retry_after=record.format_field("retry_after"),
                )
            case "error" | "resume_failed":
                yield OutputEvent(EventKind.ERROR, record.format_field("error"))

    def _parse_usage(self, record: Record) -> ModelUsage:
        """A count that the record does not divide into input and output is taken as input."""
        output_tokens = record.get_count("output_tokens")
        input_tokens = (
            record.get_count("input_tokens") or record.get_count("tokens") - output_tokens
        )
        output_tokens = max(output_tokens, record.get_count("tokens") - input_tokens)
        cached_counts = map(record.get_count, ("cache_read_tokens", "cache_write_tokens"))
        tokens = _split_cached_input(max(input_tokens, 0), output_tokens, *cached_counts)
        return ModelUsage(tokens, record.get_number("cost_usd"), record.get_name("model"))


_PARSER_CLASSES: dict[str, type[StreamParser]] = {
    "pi": PiParser,
    "pi-onlyne": PiParser,
    "claude": ClaudeParser,
    "codex": CodexParser,
    "gemini": GeminiParser,
    "opencode": OpencodeParser,
    LLM: ProgressParser,
    STEPS: ProgressParser,
}


def create_parser(agent_name: str) -> StreamParser:
    """Return a parser for one launch of `agent_name`. A parser keeps state between records."""
    return _PARSER_CLASSES.get(agent_name, StreamParser)()
