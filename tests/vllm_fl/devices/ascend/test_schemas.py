"""Our calls also fit the torch-npu wheels for which no CPU torch can be had here."""

import ast
from pathlib import Path

import pytest
import torch

import vllm_fl
from support import npu_wheels

# No release changes the answer.
pytestmark = [pytest.mark.vllm, pytest.mark.nightly(also_in_ci=["0.13.0"])]

RUN = "2.10.0.post7"
OTHERS = ("2.9.0", "2.11.0", "2.14.0")
SPLIT = "_npu_paged_attention_splitfuse"
# We ask whether these exist.
OPTIONAL = (f"{SPLIT}_v2", "npu_chunk_gated_delta_rule", "npu_fused_causal_conv1d")
OPTIONAL += ("_npu_fused_infer_attention_score_get_max_workspace",)  # the trial of graphs asks
ATTENTION = ast.parse(
    Path(vllm_fl.__file__).with_name("devices").joinpath("ascend/attention.py").read_text()
)
(FUSED_OPTIONS,) = (
    x.body[-1].value for x in ATTENTION.body if getattr(x, "name", "") == "_fused_options"
)
CALLS = [
    (name, node)
    for path in Path(vllm_fl.__file__).parent.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Call)
    for owner, _, called in [ast.unparse(node.func).rpartition(".")]
    if owner == "torch_npu" or (path.name, called) == ("attention.py", "kernel")
    for name in ([called] if owner else [SPLIT, f"{SPLIT}_v2"])
]


def bind(call, schema):
    """The name and type of the parameter that each argument reaches."""
    schema = torch._C.parse_schema(schema)
    assert not any(isinstance(argument, ast.Starred) for argument in call.args)
    positional = [parameter.name for parameter in schema.arguments if not parameter.kwarg_only]
    assert len(call.args) <= len(positional), f"too many arguments for {schema}"
    keywords = [
        x for each in call.keywords for x in ([each] if each.arg else FUSED_OPTIONS.keywords)
    ]
    names = positional[: len(call.args)] + [keyword.arg for keyword in keywords]
    types = {parameter.name: str(parameter.type) for parameter in schema.arguments}
    required = {p.name for p in schema.arguments if not p.has_default_value()}
    assert len(set(names)) == len(names), f"an argument is given twice to {schema}"
    assert required <= set(names) <= set(types), f"{ast.unparse(call)} does not fit {schema}"
    return [(name, types[name]) for name in names], [str(r.type) for r in schema.returns]


@pytest.mark.parametrize("wheel", OTHERS)
def test_our_calls_bind_as_on_the_wheel_that_runs(wheel):
    ran, other = npu_wheels.schemas(RUN), npu_wheels.schemas(wheel)
    assert len(CALLS) > 15
    for name, call in CALLS:
        if name in other or name not in OPTIONAL:
            assert bind(call, other[name]) == bind(call, ran[name])


def test_a_call_that_only_newer_wheels_take_is_caught():
    call = ast.parse("torch_npu.npu_rotary_mul(x, cos, sin, rotate=matrix)").body[0].value
    old, new = (npu_wheels.schemas(wheel)["npu_rotary_mul"] for wheel in OTHERS[:2])
    assert bind(call, new)
    with pytest.raises(AssertionError, match="does not fit"):
        bind(call, old)
