"""vllm-plugin-FL's variables and files mean here what its manual says that they mean there."""

import json

import pytest

from vllm_fl import _log
from vllm_fl._errors import SetupError
from vllm_fl.ops.policy import Policy

pytestmark = pytest.mark.vllm

CONFIG = """
prefer: vendor
strict: true
deny_vendors: [ascend]
op_backends:
  rms_norm: [vendor:cuda, flagos, reference]
  silu_and_mul: vendor:cpu|reference
flagos_blacklist:
  - mm
  - gelu_and_mul
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    def run(config=None, orders=None, encoding="utf-8", **variables):
        for name, text in dict(VLLM_FL_CONFIG=config, VLLM_FL_OP_CONFIG=orders).items():
            if text is not None:
                (tmp_path / name).write_text(text, encoding)
                variables[name] = f"~/{name}"
        _log.warning_once.cache_clear()
        with monkeypatch.context() as patch:
            for name, value in dict(variables, HOME=str(tmp_path)).items():
                patch.setenv(name, value)
            return Policy.read()

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_sets_the_order_and_beats_the_variables(read, capfd, encoding):
    beaten = dict(VLLM_FL_PER_OP="gemma_rms_norm=flagos", VLLM_FL_DENY_VENDORS="cpu")
    policy = read(CONFIG, '{"rms_norm": "reference"}', encoding, VLLM_FL_STRICT="0", **beaten)
    assert policy.order("rms_norm") == (("flagos", "reference"), "op_backends in VLLM_FL_CONFIG")
    assert policy.order("silu_and_mul")[0] == ("vendor", "reference")
    assert policy.order("gemma_rms_norm")[0] == ("vendor", "flagos", "reference")
    assert (policy.strict, policy.vendor_refusal) == (True, None)
    assert policy.flagos_refusal("gemma_rms_norm") is None
    assert policy.flagos_refusal("gelu_and_mul") == "in flagos_blacklist in VLLM_FL_CONFIG"
    assert capfd.readouterr().err == ""


def test_an_empty_file_prefers_flaggems(read):
    assert (read("").prefer, read("").overrides_torch, read().overrides_torch) == (
        "flagos",
        True,
        False,
    )


def test_the_json_file_beats_the_variable(read):
    policy = read(orders=json.dumps({"rms_norm": "Vendor"}), VLLM_FL_PER_OP="silu_and_mul=flagos")
    assert policy.per_op == {"rms_norm": ("vendor",)}


@pytest.mark.parametrize(
    ("variables", "allow", "deny"),
    [
        (dict(VLLM_FL_FLAGOS_BLACKLIST_APPEND="add"), (), ("mm", "gelu_and_mul", "add")),
        (dict(VLLM_FL_FLAGOS_BLACKLIST="a", VLLM_FL_FLAGOS_BLACKLIST_APPEND="b"), (), ("a", "b")),
        (dict(VLLM_FL_FLAGOS_WHITELIST="a", VLLM_FL_FLAGOS_BLACKLIST_APPEND="a"), ("a",), ()),
    ],
)
def test_the_lists_in_the_environment_beat_the_one_in_the_file(read, variables, allow, deny):
    policy = read(CONFIG, **variables)
    assert (policy.allow, policy.deny) == (allow, deny)


def test_the_global_switch_turns_flaggems_off(read):
    policy = read(VLLM_FL_PREFER_ENABLED="false", USE_FLAGGEMS="1", VLLM_FL_PREFER="flagos")
    assert not policy.overrides_torch
    assert policy.flagos_refusal("rms_norm") == "VLLM_FL_PREFER_ENABLED is off"


def test_a_switch_that_is_neither_on_nor_off_warns_once_and_truly(read, capfd):
    assert read(USE_FLAGGEMS="maybe").flagos_refusal("rms_norm") == "USE_FLAGGEMS is off"
    (line,) = capfd.readouterr().err.splitlines()
    assert line.endswith("it stays off")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("oot_blacklist: [fused_moe]", "read oot_blacklist in VLLM_FL_CONFIG: list those"),
        ("perfer: vendor", "read perfer in VLLM_FL_CONFIG: it reads prefer"),
        ("op_backends: {rms_nrom: [vendor]}", "did you mean rms_norm?"),
    ],
)
def test_what_is_not_read_gets_one_warning(read, capfd, config, words):
    read(config)
    (line,) = capfd.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            dict(VLLM_FL_CONFIG="/absent.yaml"),
            "VLLM_FL_CONFIG=/absent.yaml cannot be read.*No such",
        ),
        (dict(config="prefer: [vendor"), "cannot be read.*line 1"),
        (dict(config="- vendor"), "must hold a mapping"),
        (dict(config="prefer: fast"), "prefer in VLLM_FL_CONFIG names 'fast'"),
        (dict(config="op_backends: [a]"), "op_backends in VLLM_FL_CONFIG must map operators"),
        (dict(config="deny_vendors: {a: 1}"), "deny_vendors in VLLM_FL_CONFIG must be a name"),
        (dict(orders="{"), "VLLM_FL_OP_CONFIG=.* cannot be read"),
        (dict(orders='{"rms_norm": "fast"}'), "VLLM_FL_OP_CONFIG names 'fast'"),
    ],
)
def test_a_bad_file_stops_the_start_with_the_cause(read, given, message):
    with pytest.raises(SetupError, match=message):
        read(**given)
