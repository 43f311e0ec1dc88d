"""The registry of agents, and what each derives without running."""

import pytest

from swarm_agents import get_agent, list_starter_agents
from swarm_errors import SwarmError


def test_starter_agents_are_ordered_by_priority():
    names = [agent.name for agent in list_starter_agents()]
    assert names == ["claude", "codex", "pi", "gemini", "opencode"]


@pytest.mark.parametrize(
    ("agent", "denied_call", "expected"),
    [
        ("claude", "Bash go vet ./...", '"allow": ["go vet"]'),
        ("claude", "Bash cd a && make test && mypy src 2>&1 | tail", '"allow": ["mypy"]'),
        (
            "gemini",
            "run_shell_command uv run python -m mypy .",
            '"allow": ["uv run python -m mypy"]',
        ),
        ("opencode", "bash npm run lint -- 'truncat", '"allow": ["npm run lint"]'),
        ("claude", "Bash python3 -c 'print(1)'", '"allow": ["python3 -c \'print(1)\'"]'),
        ("claude", "Bash git diff --output=x", None),
        ("claude", 'Write {"file_path": "/a"}', None),
        ("codex", "shell touch /opt/cache/a", '"agent_args": ["--add-dir", "/opt/cache"]'),
        ("codex", "shell pip install a 2>/dev/null", '"sandbox": {"isolate": true}'),
    ],
)
def test_suggestion_names_the_setting_that_permits_a_denied_call(agent, denied_call, expected):
    assert get_agent(agent).suggest_permission(denied_call, ["make test"]) == expected


@pytest.mark.parametrize(
    ("agent", "denied_call", "expected"),
    [
        ("claude", "Bash go vet ./...", None),
        ("codex", "shell touch /opt/cache/a", '"sandbox": {"writable": ["/opt/cache"]}'),
        ("codex", "shell git commit", None),
    ],
)
def test_suggestion_for_an_isolated_hop_names_only_a_writable_path(agent, denied_call, expected):
    assert get_agent(agent).suggest_permission(denied_call, is_isolated=True) == expected


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (b"\xef\xbb\xbf \n", "empty"),
        (b"caf\xe9", "0xe9 at offset 3"),
        ("a".encode("utf-16"), "UTF-16"),
    ],
)
def test_payload_must_be_text_only_for_a_model(payload, message):
    get_agent("argv").validate_payload(payload)
    with pytest.raises(SwarmError, match=message):
        get_agent("pi").validate_payload(payload)
