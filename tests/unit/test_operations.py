"""Operation declarations, argument validation and dispatch."""

from types import SimpleNamespace

import pytest

import swarm_operations
from swarm_errors import StorageError, SwarmError, UnavailableError
from swarm_operations import (
    OPERATIONS,
    OperationScope,
    ParameterSchema,
    ToolSet,
    handle_request,
    operation,
)
from swarm_tools import BOARD_TOOLS, HAND_OFF_TOOLS, build_supervisor_tools
from swarm_validation import ValidationError


def handle_example(
    context: UndefinedContext,  # noqa: F821 (the annotation must not be evaluated)
    to: str,
    from_: str = ".",
    after: list[str] | None = None,
    count: int = 1,
    timeout_s: float | None = None,
    force: bool = False,
):
    return {"to": to, "from": from_}


def validate_example(**raw_arguments):
    return ParameterSchema(handle_example).validate_arguments("example", raw_arguments)


@pytest.fixture
def registry(monkeypatch):
    """Replace the registry with an empty one."""
    monkeypatch.setattr(swarm_operations, "OPERATIONS", {})
    return swarm_operations.OPERATIONS


def register_failing_operation(error):
    @operation("fail", scope=OperationScope.HOP)
    def raise_error(context):
        raise error


def test_parameters_have_external_names_and_schemas():
    schema = ParameterSchema(handle_example).build_json_schema()
    assert schema["properties"] == {
        "to": {"type": "string"},
        "from": {"type": "string"},
        "after": {"type": "array", "items": {"type": "string"}},
        "count": {"type": "integer"},
        "timeout_s": {"type": "number"},
        "force": {"type": "boolean"},
    }
    assert schema["required"] == ["to"]


def test_validation_maps_names_and_omits_null_arguments():
    arguments = validate_example(to="a\0", after=None, timeout_s=0, count=-1, **{"from": "b"})
    assert arguments == {"to": "a\0", "timeout_s": 0, "count": -1, "from_": "b"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("to", 1),
        ("to", None),
        ("after", "a"),
        ("after", [1]),
        ("count", True),
        ("count", 1.5),
        ("count", 2**62),
        ("timeout_s", -1),
        ("timeout_s", float("nan")),
        ("timeout_s", float("inf")),
        ("force", 1),
        ("context", "x"),
        ("from_", "x"),
    ],
)
def test_validation_rejects_invalid_argument_by_name(name, value):
    with pytest.raises(ValidationError) as raised:
        validate_example(**{"to": "a", name: value})
    assert raised.value.key_path == (name,)


def test_declared_operation_is_dispatched_by_name(registry):
    operation("example", scope=OperationScope.HOP)(handle_example)
    request = {"id": 7, "op": "example", "to": "a"}
    assert handle_request(None, request, is_spooled=True) == {"to": "a", "from": "."}
    assert registry["example"].tool_set is ToolSet.HAND_OFF


def test_control_operation_is_rejected_only_in_spool(registry):
    operation("example", scope=OperationScope.CONTROL)(handle_example)
    request = {"op": "example", "to": "a"}
    assert handle_request(None, request, is_spooled=False)["to"] == "a"
    with pytest.raises(SwarmError, match="spool"):
        handle_request(None, request, is_spooled=True)


def test_storage_error_is_reported_as_unavailable(registry):
    cause = StorageError("disk full")
    register_failing_operation(cause)
    context = SimpleNamespace(events=SimpleNamespace(report_storage_error=str))
    with pytest.raises(UnavailableError, match="disk full") as raised:
        handle_request(context, {"op": "fail"})
    assert raised.value.__cause__ is cause


def test_other_os_error_fails_request_without_retry(registry):
    register_failing_operation(FileNotFoundError("missing.txt"))
    with pytest.raises(SwarmError, match=r"missing\.txt") as raised:
        handle_request(None, {"op": "fail"})
    assert raised.value.code == "error"


@pytest.mark.parametrize("name", OPERATIONS)
def test_declaration_is_consistent_with_handler(name):
    declaration = OPERATIONS[name]
    parameters = declaration.parameters.validators
    assert declaration.handler.__doc__
    assert declaration.idempotency_parameter in (None, *parameters)
    assert set(declaration.tool_hidden_parameters) <= set(parameters)
    if declaration.scope is OperationScope.HOP:
        assert "task_id" in parameters
    else:
        assert not declaration.deferrable


def test_each_declared_tool_is_in_one_tool_set():
    tool_names = [*HAND_OFF_TOOLS, *BOARD_TOOLS, *build_supervisor_tools()]
    declared_names = [entry.tool_name for entry in OPERATIONS.values() if entry.tool_name]
    assert len(set(declared_names)) == len(declared_names)
    assert set(declared_names) <= set(tool_names)
    # A supervisor has its own variant of these two.
    repeated_names = {name for name in tool_names if tool_names.count(name) > 1}
    assert repeated_names == {"swarm_tell", "swarm_inbox"}


def test_job_id_is_an_alias_of_task_id():
    parameters = OPERATIONS["cancel"].parameters
    for arguments in (
        {"job_id": "a"},
        {"job_id": "a", "task_id": "a"},
        {"job_id": None, "task_id": "a"},
    ):
        assert parameters.validate_arguments("cancel", arguments) == {"task_id": "a"}
    with pytest.raises(SwarmError, match="differ"):
        parameters.validate_arguments("cancel", {"job_id": "a", "task_id": "b"})


def test_hop_tools_omit_parameters_that_client_supplies():
    assert list(HAND_OFF_TOOLS["swarm_send"].schema["properties"]) == ["to", "text", "after"]
    for tool in (HAND_OFF_TOOLS | BOARD_TOOLS).values():
        assert not {"task_id", "request_id"} & set(tool.schema["properties"])
