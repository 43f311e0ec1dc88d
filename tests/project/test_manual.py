"""The commands, templates, specs, messages and links in the documentation are valid."""

import ast
import json
import re
import shlex
import subprocess

import pytest

import swarm_commands  # noqa: F401 (registers the commands)
from harness import PROJECT
from real_agents import build_shell_call, use_agent
from swarm_cli import COMMANDS, Invocation, get_command

PAGES = sorted(
    [*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md"), *PROJECT.glob("swarm_data/skill/*")]
)


def list_code_blocks(language, pages=PAGES):
    pattern = f"(?ms)^```{language}\n(.*?)^```"
    return [block for page in pages for block in re.findall(pattern, page.read_text())]


def run_readme_script(swarm, heading):
    """Run the first shell block under `heading`, and return its stdout."""
    section = (PROJECT / "README.md").read_text().partition(f"## {heading}\n")[2]
    script = section.partition("```sh\n")[2].partition("```")[0]
    swarm.install_program("onlyne-swarm", PROJECT / "onlyne_swarm.py")
    result = subprocess.run(
        ["sh", "-ec", script],
        capture_output=True,
        text=True,
        cwd=swarm.root,
        env=swarm.env,
        stdin=subprocess.DEVNULL,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def list_source_strings():
    """Return each string literal in the source, with adjacent literals concatenated."""
    return [
        node.value
        for path in PROJECT.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]


def list_heading_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_readme_loop_example_runs(swarm):
    assert "approved: hello!!!" in run_readme_script(swarm, "A loop of your own")
    assert [task["to_ws"] for task in swarm.list_tasks()] == ["planner", *["coder", "reviewer"] * 3]


@pytest.mark.interop
def test_readme_coding_agent_example_runs(swarm, model):
    use_agent(swarm, model, "claude")
    swarm.commit_files({"Makefile": "test:\n\t@test -e verbose\n"})
    responses_by_role = {
        "# You are planner": [
            build_shell_call("claude", "onlyne-swarm send coder 'add it'"),
            build_shell_call("claude", "onlyne-swarm send reviewer 'check it' --after sent"),
            "planned",
        ],
        "# You are coder": [build_shell_call("claude", "touch verbose"), "added"],
        "# You are reviewer": [
            build_shell_call("claude", "make test"),
            build_shell_call("claude", "onlyne-swarm complete --verdict approve fine"),
            "approved",
        ],
    }

    def select_response(turn):
        role = next(role for role in responses_by_role if role in turn.system)
        return responses_by_role[role][turn.step]

    model.script = select_response
    assert "integrated, tests passed" in run_readme_script(swarm, "A team of coding agents")
    assert swarm.run_git("ls-files").split() == ["Makefile", "verbose"]


def test_readme_make_targets_exist():
    targets = re.findall(r"(?m)^make (\w+)", (PROJECT / "README.md").read_text())
    assert "test" in targets
    subprocess.run(["make", "-n", *targets], cwd=PROJECT, check=True, capture_output=True)


def test_documented_templates_and_settings_load(swarm):
    swarm.write_template("reviewer")
    [settings] = list_code_blocks("toml")
    swarm.write(".onlyne/config.toml", settings)
    templates = list_code_blocks("jsonc")
    assert len(templates) > 4
    for index, template in enumerate(templates):
        swarm.write(f".agents/.schedule/w{index}/template.workspace.jsonc", template)
    # The other two workspaces are the root and `reviewer`.
    assert swarm.run_cli_json("workspace", "sync")["workspaces"] == len(templates) + 2


def test_documented_specs_are_accepted(swarm):
    specs = list_code_blocks("json", [PROJECT / "docs/jobs.md"])
    shell_text = "".join(list_code_blocks("sh"))
    specs += re.findall(r"echo '(\{.*\})' \| onlyne-swarm submit --spec", shell_text)
    assert len(specs) > 2
    for file_name in ("README.md", "a.py"):
        swarm.write(file_name, "")
    swarm.start().run_cli("pause")
    for spec in specs:
        swarm.run_cli("submit", "--spec", "-", stdin=spec.encode())
    assert len(swarm.list_tasks()) == len(specs)


def test_documented_json_parses():
    assert all(json.loads(block) for block in list_code_blocks("json"))


def test_documented_command_lines_parse():
    command_lines = re.findall(r"(?m)^onlyne-swarm (.*)", "".join(list_code_blocks("sh")))
    assert len(command_lines) > 15
    for command_line in command_lines:
        name, *arguments = shlex.split(command_line, comments=True)
        assert Invocation(get_command(name), arguments)[name] is True


def test_command_reference_lists_every_command():
    documented_names = re.findall(r"`([a-z-]+)", (PROJECT / "docs/commands.md").read_text())
    assert set(COMMANDS) <= set(documented_names)


def test_troubleshooting_headings_quote_existing_messages():
    source_text = "\n".join(list_source_strings())
    headings = re.findall(r"(?m)^##+ .*", (PROJECT / "docs/troubleshooting.md").read_text())
    messages = [text for heading in headings for text in re.findall("`(.*?)`", heading)]
    assert len(messages) > 15
    # An ellipsis, or a number with its unit, stands for an interpolated value.
    fragments = [
        fragment.strip(" :") for text in messages for fragment in re.split(r"\.\.\.|\d+ \w+", text)
    ]
    assert [fragment for fragment in fragments if fragment not in source_text] == []


def test_documentation_links_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target_page = page.parent / path if path else page
            anchors = list_heading_anchors(target_page)
            assert not anchor or anchor in anchors, f"{page.name} links to {path}#{anchor}"
