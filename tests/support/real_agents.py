"""Configures the real agent programs to use a temporary HOME and the test's model server."""

import json
import shlex

from model_server import ToolCall

COST = {"input": 1000, "output": 5000}  # USD per million tokens, so a model call costs $0.20
SUB_AGENT_CALLS = {
    "claude": ToolCall("Agent", {"description": "look", "prompt": "SUBTASK"}),
    "codex": ToolCall(
        "spawn_agent", {"message": "SUBTASK", "fork_context": True}, "multi_agent_v1"
    ),
    "gemini": ToolCall("invoke_agent", {"agent_name": "generalist", "prompt": "SUBTASK"}),
    "opencode": ToolCall(
        "task", {"description": "look", "prompt": "SUBTASK", "subagent_type": "general"}
    ),
}


def write_home_file(swarm, path, content):
    swarm.write(f"../home/{path}", content if isinstance(content, str) else json.dumps(content))


def update_home_json(swarm, path, **values):
    """Add `values` to the top-level object of a settings file, which need not exist."""
    file = swarm.base / "home" / path
    write_home_file(swarm, path, (json.loads(file.read_text()) if file.exists() else {}) | values)


def configure_pi(swarm, url):
    swarm.env |= {"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "PI_SKIP_VERSION_CHECK": "1"}
    cost = {**COST, "cacheRead": 0, "cacheWrite": 0}
    models = [{"id": name, "reasoning": True, "cost": cost} for name in ("small", "large")]
    provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": "none"}
    providers = {"mock": {**provider, "models": [*models, {"id": "unpriced"}]}}
    write_home_file(swarm, ".pi/agent/models.json", {"providers": providers})
    defaults = {"defaultProvider": "mock", "defaultModel": "small"}
    write_home_file(swarm, ".pi/agent/settings.json", {**defaults, "retry": {"enabled": False}})


def configure_claude(swarm, url):
    swarm.env |= {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "none",
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
    }


def configure_codex(swarm, url):
    config = f"""model_provider = "mock"
model = "small"
check_for_update_on_startup = false
analytics.enabled = false
features = {{ plugins = false, apps = false }}
# The test's swarm is in /tmp, which would otherwise be writable as a whole.
sandbox_workspace_write.exclude_slash_tmp = true
[model_providers.mock]
name = "mock"
base_url = "{url}/v1"
request_max_retries = 0
stream_max_retries = 0
"""
    write_home_file(swarm, ".codex/config.toml", config)


def configure_gemini(swarm, url):
    swarm.env |= {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "none"}
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {
            "enableAutoUpdate": False,
            "enableAutoUpdateNotification": False,
            "maxAttempts": 1,
        },
        "model": {"name": "small"},
    }
    write_home_file(swarm, ".gemini/settings.json", settings)


def configure_opencode(swarm, url):
    for feature in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE"):
        swarm.env[f"OPENCODE_DISABLE_{feature}"] = "1"
    swarm.env["npm_config_offline"] = "true"
    options = {"baseURL": f"{url}/v1", "apiKey": "none"}
    models = {name: {"cost": COST} for name in ("small", "large")}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": models}
    write_home_file(
        swarm,
        ".config/opencode/opencode.json",
        {"model": "mock/small", "provider": {"mock": provider}},
    )


AGENT_CONFIGURATORS = {
    "pi": configure_pi,
    "claude": configure_claude,
    "codex": configure_codex,
    "gemini": configure_gemini,
    "opencode": configure_opencode,
}


def use_agent(swarm, model, name):
    """Put the agent `name` on the PATH of `swarm`, and configure it for the server `model`."""
    if not (swarm.bin / "node").exists():
        swarm.link_programs("tools/bin/node")
    swarm.link_programs(f"agents/node_modules/.bin/{name}")
    AGENT_CONFIGURATORS[name](swarm, model.url)


def build_shell_call(agent, command):
    """Return the tool call with which `agent` runs `command`."""
    return {
        "pi": ToolCall("bash", {"command": command}),
        "claude": ToolCall("Bash", {"command": command}),
        "codex": ToolCall("exec_command", {"cmd": command}),
        "gemini": ToolCall("run_shell_command", {"command": command}),
        "opencode": ToolCall("bash", {"command": command, "description": "a command"}),
    }[agent]


def build_read_call(agent, path):
    """Return the tool call with which `agent` reads `path`."""
    return {
        "pi": ToolCall("read", {"path": str(path)}),
        "claude": ToolCall("Read", {"file_path": str(path)}),
        "codex": build_shell_call("codex", f"cat {shlex.quote(str(path))}"),
        "gemini": ToolCall("read_file", {"file_path": str(path)}),
        "opencode": ToolCall("read", {"filePath": str(path)}),
    }[agent]


def build_write_call(agent, path, text):
    """Return the tool call with which `agent` writes `text` to `path`."""
    return {
        "pi": ToolCall("write", {"path": str(path), "content": text}),
        "claude": ToolCall("Write", {"file_path": str(path), "content": text}),
        "codex": build_shell_call("codex", f"echo -n {text} >{shlex.quote(str(path))}"),
        "gemini": ToolCall("write_file", {"file_path": str(path), "content": text}),
        "opencode": ToolCall("write", {"filePath": str(path), "content": text}),
    }[agent]
