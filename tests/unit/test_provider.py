"""The classification of provider errors, their reset times, and prices."""

import sys
import time
from datetime import datetime

import pytest
from genai_prices import Usage, calc_price
from hypothesis import given
from hypothesis import strategies as st

from swarm_streams import TokenUsage, classify_provider_error, find_price, parse_reset_time
from swarm_task import ProviderErrorKind

QUOTA = ProviderErrorKind.QUOTA
AUTH = ProviderErrorKind.AUTH
OUTAGE = ProviderErrorKind.OUTAGE
BILLING = ProviderErrorKind.BILLING
NOW = datetime.fromisoformat("2027-12-30T12:00Z").timestamp()  # a Thursday
EXCEEDED_QUOTA = "You exceeded your current quota, please check your plan and billing details."


@pytest.mark.parametrize(
    ("message", "expected_kind"),
    [
        ('429: {"message": "slow down"}', QUOTA),
        ("You've hit your usage limit. Visit the settings to purchase more credits", QUOTA),
        ("You're out of extra usage · resets 3pm", QUOTA),
        ("You're out of usage credits. Run /usage-credits to keep using it", QUOTA),
        ("You have exhausted your capacity on this model. Your quota will reset after 5h", QUOTA),
        ("429: Your org is out of usage · add funds to continue", BILLING),
        ("429: Your usage allocation has been disabled by your admin", BILLING),
        ("Usage is paused for your organization.", BILLING),
        ("429: Your project has exceeded its monthly spending cap. RESOURCE_EXHAUSTED", BILLING),
        ("Opus is experiencing high load, please use /model to switch", OUTAGE),
        ("429: Rate limit reached for this API key", QUOTA),
        (f"429: {EXCEEDED_QUOTA} See https://ai.google.dev/gemini-api/docs/rate-limits", QUOTA),
        ('429: {"code":"1308","message":"Usage limit reached for 5 hour."}', QUOTA),
        (f"429: {EXCEEDED_QUOTA}", BILLING),
        ('429: {"code": "project_spend_limit_exceeded"}', BILLING),
        ("400: Your credit balance is too low to access the API", BILLING),
        ("400 You have reached your specified workspace API usage limits.", BILLING),
        ("Your workspace is out of credits. Add credits to continue.", BILLING),
        ("You hit your spend cap set in your workspace.", BILLING),
        ("Quota exceeded. Check your plan and billing details.", BILLING),
        ('status 429: {"error":{"code":"1121","message":"locked"}}', BILLING),
        ("Request rejected (429) · [1113][no resource package]", BILLING),
        ("402: anything", BILLING),
        ('402: {"limit_source": "openrouter_in_flight_budget"}', QUOTA),
        ("unexpected status 401 Unauthorized", AUTH),
        ("403: OAuth token has been revoked", AUTH),
        ("400: API key not valid", AUTH),
        ("API Error: 529 Overloaded", OUTAGE),
        ("Connection error.", OUTAGE),
        ("stream disconnected before completion: connection reset", OUTAGE),
        ("the response ended with insufficient_system_resource", OUTAGE),
        ("stream disconnected: Incomplete response returned, reason: content_filter", None),
        ("stream disconnected: Incomplete response returned, reason: max_output_tokens", None),
        ('429: Request too large on tokens per min, "code": "rate_limit_exceeded"', None),
        ("403: Request blocked: prompt injection patterns detected", None),
        ("403: forbidden", None),
        ("403: this API key has no access to this model", None),
        ('400: {"code":"1301"}', None),
        ("400: prompt is too long: 401234 tokens > 200000", None),
        ("400: Invalid schema for function 'get_rate_limit': bad quota or billing field", None),
        ("400: Invalid schema for function 'get_credit_balance'", None),
        ("400: request 11130 has 1113 parts", None),
        ("Path not in workspace: /x/authentication.py", None),
        ("400: the tool call timed out", None),
        ("the model refused line 500 of the file", None),
    ],
)
def test_provider_error_is_classified_by_status_and_phrase(message, expected_kind):
    assert classify_provider_error(message) is expected_kind


@pytest.fixture
def fixed_clock(monkeypatch):
    """Set the time to `NOW`, and the local zone to UTC-5."""
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: NOW)
        patch.setenv("TZ", "EST5")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("message", "retry_after", "expected_time"),
    [
        ("Try again in ~12 min.", "", "2027-12-30T12:12Z"),
        ("retry in 1h 2m 3.5s", "", "2027-12-30T13:02:03.5Z"),
        ("try again in 250 milliseconds", "", "2027-12-30T12:00:00.25Z"),
        ("try again in 2 days and 3 hours", "", "2028-01-01T15:00Z"),
        ('"retryDelay": "34s"', "", "2027-12-30T12:00:34Z"),
        ('{"resets_at":1830190400}', "", "2027-12-30T18:13:20Z"),
        ("usage limit reached|1830190400", "", "2027-12-30T18:13:20Z"),
        ("You will regain access on 2028-01-01 at 00:00 UTC.", "", "2028-01-01T00:00Z"),
        ("Your limit will reset at 2027-12-31 08:30:15]", "", "2027-12-31T00:30:15Z"),
        ("您的限额将在 2027-12-31 08:30:15 重置", "", "2027-12-31T00:30:15Z"),
        ("resets at 2027-12-31T08:30:15.123+02:00", "", "2027-12-31T06:30:15Z"),
        ("Try again at Mar 3rd, 2031 3:05 PM.", "", "2031-03-03T20:06Z"),
        ("Try again at 3:05 PM.", "", "2027-12-30T20:06Z"),
        ("resets 12:30am (UTC)", "", "2027-12-31T00:31Z"),
        ("resets 12pm (UTC)", "", "2027-12-30T12:01Z"),
        ("resets Jan 2, 8am (Asia/Tokyo)", "", "2028-01-01T23:01Z"),
        ("resets Dec 31 at 1pm (Europe/Paris)", "", "2027-12-31T12:01Z"),
        ("resets Mon 9am (UTC)", "", "2028-01-03T09:01Z"),
        ("retry in 5s", "600", "2027-12-30T12:10Z"),
        ("", "Fri, 31 Dec 2027 07:28:00 GMT", "2027-12-31T07:28Z"),
        ("retry in 5s", "soon", "2027-12-30T12:00:05Z"),
        ("try again in 3 weeks", "", None),
        ("resets Feb 31, 8am", "", None),
        ("resets 8am (Mars/Olympus)", "", None),
        ("Try again later.", "", None),
    ],
)
def test_reset_time_is_parsed_in_each_form(fixed_clock, message, retry_after, expected_time):
    expected = expected_time and datetime.fromisoformat(expected_time).timestamp()
    assert parse_reset_time(message, retry_after) == expected


RESET_WORDS = ["resets ", "again in ", "at ", "Jan ", "Mon ", "am", " (", ")", "/", ":", "-", "s"]
RESET_WORDS += [" ", "0", "99", "0000", "9999", "12", "T", "UTC", "+99:99", "²", "..", "Asia"]


@given(st.lists(st.sampled_from(RESET_WORDS)).map("".join), st.text())
def test_any_text_gives_a_finite_reset_time_or_none(message, retry_after):
    reset_at = parse_reset_time(f"resets {message}", retry_after)
    assert reset_at is None or abs(reset_at) < sys.float_info.max


def test_price_matches_table_on_each_side_of_a_tier():
    price = find_price("openai/gpt-6.2-sol", "my-gateway")
    _, long_tier = price.tiers
    for input_tokens in (long_tier.start_tokens, long_tier.start_tokens + 1):
        usage = Usage(input_tokens=input_tokens, cache_read_tokens=50_000, output_tokens=900)
        expected_usd = float(calc_price(usage, "gpt-6.2-sol").total_price)
        tokens = TokenUsage(input_tokens - 50_000, 900, cache_read=50_000)
        assert price.compute_cost(tokens) == pytest.approx(expected_usd)
    total = TokenUsage(input=1_000_000)
    assert price.compute_cost(total, is_single_call=False) == price.tiers[0].rates[0]
