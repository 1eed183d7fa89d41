"""Every call that we make fits the schemas of the published torch-npu wheels."""

import ast
from pathlib import Path

import pytest
import torch

import vllm_fl
from support import npu, npu_wheels

pytestmark = [pytest.mark.vllm, pytest.mark.full("0.13.0")]  # no release changes the answer

WHEELS = ("2.9.0", "2.11.0", "2.14.0")
SIMULATOR = npu.SIMULATOR / "torch_npu"
SIMULATED = {
    schema.name.partition("::")[2]: schema
    for schema in map(
        torch._C.parse_schema, (SIMULATOR / "schemas.txt").read_text().splitlines()[1:]
    )
}
CALLS = [
    node
    for path in Path(vllm_fl.__file__).parent.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Call)
    and isinstance(node.func, ast.Attribute)
    and ast.unparse(node.func.value) == "torch_npu"
]


def bind(call, schema):
    """The name and type of the parameter that each argument reaches."""
    assert not any(isinstance(argument, ast.Starred) for argument in call.args)
    positional = [parameter.name for parameter in schema.arguments if not parameter.kwarg_only]
    assert len(call.args) <= len(positional), f"too many arguments for {schema}"
    names = positional[: len(call.args)] + [keyword.arg for keyword in call.keywords]
    types = {parameter.name: str(parameter.type) for parameter in schema.arguments}
    required = {p.name for p in schema.arguments if not p.has_default_value()}
    assert len(set(names)) == len(names), f"an argument is given twice to {schema}"
    assert required <= set(names) <= set(types), f"{ast.unparse(call)} does not fit {schema}"
    return [(name, types[name]) for name in names], [str(r.type) for r in schema.returns]


@pytest.mark.parametrize("wheel", WHEELS)
def test_our_calls_bind_as_they_do_on_the_simulator(wheel):
    """There torch itself checks the values against those types."""
    assert {call.func.attr for call in CALLS} == set(SIMULATED) - {"get_npu_format"}
    schemas = npu_wheels.published(wheel)["schemas"]
    for call in CALLS:
        published = torch._C.parse_schema(schemas[call.func.attr])
        assert bind(call, published) == bind(call, SIMULATED[call.func.attr])


def test_a_call_that_only_newer_wheels_take_is_caught():
    call = ast.parse("torch_npu.npu_rotary_mul(x, cos, sin, rotate=matrix)").body[0].value
    old, new = (npu_wheels.published(wheel)["schemas"]["npu_rotary_mul"] for wheel in WHEELS[:2])
    assert bind(call, torch._C.parse_schema(new))
    with pytest.raises(AssertionError, match="does not fit"):
        bind(call, torch._C.parse_schema(old))


def test_the_simulator_has_the_published_schemas():
    schemas = npu_wheels.published("2.11.0")["schemas"]
    for name, schema in SIMULATED.items():
        assert str(schema) == str(torch._C.parse_schema(schemas[name]))


@pytest.mark.parametrize("wheel", WHEELS)
def test_the_simulator_invents_no_function_of_torch_npu(wheel):
    functions = npu_wheels.published(wheel)["functions"]
    ours = npu_wheels.signatures((SIMULATOR / "npu.py").read_text())
    del ours["_index"]
    if wheel == "2.9.0":  # its patch starts with a vLLM that needs a newer torch
        del ours["host_empty_cache"]
    assert {name: functions.get(name) for name in ours} == ours
