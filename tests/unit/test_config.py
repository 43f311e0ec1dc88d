"""Template keys, job specs and API endpoints."""

import pytest

from swarm_agents import READ_ONLY_GIT
from swarm_config import (
    EnvSource,
    JobSpec,
    MergeMode,
    TemplateOrigin,
    WorkspaceConfig,
    get_model_endpoint,
    get_zhipu_search_endpoint,
    isolate_api_credentials,
    load_settings,
    validate_spec,
    validate_template,
)
from swarm_errors import SwarmError
from swarm_paths import Root
from swarm_task import LLM, ORCHESTRATOR, STEPS
from swarm_validation import JsoncDocument


def test_template_values_are_converted_to_field_types():
    config = WorkspaceConfig.from_template(
        {
            "limits": {"timeout_s": 5},
            "sandbox": {"results": "out.xml", "merge": "none"},
            "env": {"A": "", "B": {"env": "X"}, "C": {"file": "/f"}},
        }
    )
    assert (config.limits.timeout_s, config.limits.concurrency) == (5, None)
    assert config.sandbox.results == ["out.xml"]
    assert config.sandbox.merge is MergeMode.NONE
    assert config.env == {
        "A": EnvSource(literal=""),
        "B": EnvSource(variable="X"),
        "C": EnvSource(file="/f"),
    }


def test_empty_sandbox_object_enables_sandbox():
    assert WorkspaceConfig.from_template({}).sandbox is None
    assert WorkspaceConfig.from_template({"sandbox": {}}).sandbox.merge is MergeMode.RUN


def test_empty_allow_overrides_default_commands():
    assert WorkspaceConfig.from_template({}).allowed_commands == READ_ONLY_GIT
    assert WorkspaceConfig.from_template({"allow": []}).allowed_commands == []


def test_relative_paths_are_resolved_only_in_declared_keys():
    values = {
        "agent": ["./a"],
        "allow": ["./a"],
        "on_failure": "b",
        "env": {"A": {"file": "f"}, "B": {"file": "~/f"}, "C": "./a"},
        "sandbox": {"verify": ["go", "./..."], "checks": [["./a"]]},
        "spec": {"commands": [["./a"], {"command": ["./a"], "cwd": "./a"}]},
        "mcp": {"server": {"command": ["./a"], "tools": ["./a"]}},
    }
    origin = TemplateOrigin("/t", lambda key, reference: f"parent/{reference}")
    assert WorkspaceConfig.resolve_relative_paths(values, origin) == {
        "agent": ["/t/a"],
        "allow": ["./a"],
        "on_failure": "parent/b",
        "env": {"A": {"file": "/t/f"}, "B": {"file": "~/f"}, "C": "./a"},
        "sandbox": {"verify": ["go", "./..."], "checks": [["/t/a"]]},
        "spec": {"commands": [{"command": ["/t/a"]}, {"command": ["/t/a"], "cwd": "./a"}]},
        "mcp": {"server": {"command": ["/t/a"], "tools": ["./a"]}},
    }


def test_template_spec_rejects_request_fields():
    with pytest.raises(SwarmError, match=r"spec\.user_prompt"):
        validate_template(JsoncDocument(b'{"spec": {"user_prompt": "x"}}', "file"))


def test_invalid_env_error_omits_values():
    with pytest.raises(SwarmError, match="env must be") as caught:
        validate_template(JsoncDocument(b'{"env": {"KEY": "token-123", "1": ""}}', "file"))
    assert "token-123" not in str(caught.value)


def test_underscore_keys_are_comments_except_in_env(tmp_path):
    raw_spec = {"_note": 1, "commands": [{"command": ["ls"], "_why": []}], "env": {"_NAME": "x"}}
    spec = validate_spec(raw_spec, str(tmp_path), ())
    assert "_note" not in spec.to_json()
    assert spec.env == {"_NAME": "x"}
    document = JsoncDocument(b'{"_note": "x", "limits": {"_note": 1, "timeout_s": 5}}', "file")
    assert validate_template(document) == {"limits": {"timeout_s": 5}}


def load_config_text(directory, text):
    (directory / ".onlyne").mkdir()
    (directory / ".onlyne/config.toml").write_text(text)
    return load_settings(Root(str(directory)), {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("workers = 2", "workers is outside any table"),
        ("[swarm]\n[adapters.wechat]\nnotify = ['x']", r"notify is in \[adapters.wechat\]"),
        ("[Swarm]\nterminal = 'tmux'", r"terminal is in \[Swarm\]"),
        ("[daily_budget]\ncost_usd = 5", "daily_budget is outside any table"),
        ("[swarm.limits]\nworkers = 2", r"workers is in \[swarm.limits\]"),
    ],
)
def test_setting_outside_swarm_table_is_rejected(tmp_path, text, message):
    with pytest.raises(SwarmError, match=message):
        load_config_text(tmp_path, text)


def test_key_of_another_program_may_have_the_name_of_a_setting(tmp_path):
    text = "[adapters.feishu]\nchannel = 'news'\n[swarm.daily_budget]\ntokens = 5"
    settings = load_config_text(tmp_path, text)
    assert settings.daily_budget == {"tokens": 5}


def test_job_spec_serializes_exactly_its_source_json():
    values = {"tools": [], "fail_fast": True, "custom_field": 1}
    assert JobSpec.from_json(values).to_json() == values


@pytest.mark.parametrize(
    ("raw_spec", "kind", "defaults"),
    [
        ({"command": ["ls", "-l"]}, STEPS, {"model": "cmd", "user_prompt": "ls -l"}),
        ({"model": "m", "user_prompt": "p"}, LLM, {}),
        (
            {"model": "m", "user_prompt": "p", "orchestrate": {}},
            ORCHESTRATOR,
            {"tools": ["read_file", "web_search"]},
        ),
    ],
)
def test_validate_spec_adds_defaults_for_job_kind(tmp_path, raw_spec, kind, defaults):
    spec = validate_spec(raw_spec | {"cwd": None}, str(tmp_path), ())
    assert spec.kind == kind
    assert spec.to_json() == {"timeout_s": 300, "workdir": str(tmp_path), **defaults, **raw_spec}


@pytest.mark.parametrize(
    ("workspace_env", "cleared_names"),
    [
        ({"OTHER": "x"}, set()),
        ({"HIVE_API_BASE": "x"}, {"HIVE_API_KEY"}),
        ({"HIVE_WEB_SEARCH_BASE": "x"}, {"HIVE_WEB_SEARCH_KEY"}),
        ({"OPENAI_API_KEY": "x"}, {"HIVE_API_KEY", "HIVE_API_BASE"}),
        (
            {"OPENAI_API_BASE": "x"},
            {"OPENAI_API_KEY", "OPENAI_BASE_URL", "HIVE_API_KEY", "HIVE_API_BASE"},
        ),
    ],
)
def test_conflicting_inherited_credentials_are_cleared(workspace_env, cleared_names):
    expected = dict.fromkeys(cleared_names, "") | workspace_env
    assert isolate_api_credentials(workspace_env) == expected


def test_openai_key_is_not_used_with_hive_base_url():
    with pytest.raises(SwarmError, match="HIVE_API_KEY"):
        get_model_endpoint({"HIVE_API_BASE": "http://127.0.0.1:1", "OPENAI_API_KEY": "key"})


def test_search_reuses_model_key_only_for_same_origin():
    env = {"HIVE_API_KEY": "key", "HIVE_API_BASE": "http://127.0.0.1:1/v1"}
    endpoint = get_zhipu_search_endpoint(env | {"HIVE_WEB_SEARCH_BASE": "http://127.0.0.1:1/s"})
    assert endpoint == ("http://127.0.0.1:1/s", "key")
    with pytest.raises(SwarmError, match="HIVE_WEB_SEARCH_KEY"):
        get_zhipu_search_endpoint(env | {"HIVE_WEB_SEARCH_BASE": "http://127.0.0.1:2/s"})
