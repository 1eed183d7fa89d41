"""How the dispatcher chooses. Timings are scripted, so that no test depends on a clock."""

import json
import os

import pytest
import torch

from vllm_fl import _log, cli
from vllm_fl._errors import SetupError
from vllm_fl.devices.cpu.device import CPU
from vllm_fl.ops import Mode, OpManager, Spec, store
from vllm_fl.ops.policy import Policy
from vllm_fl.ops.samples import Samples, typical_specs
from vllm_fl.ops.trial import TrialResult

pytestmark = pytest.mark.vllm

HERE = torch.device("cpu")
SPECS = {spec.op: spec for spec in typical_specs(torch.float32, 64)}


class Toy(CPU):
    vendor_kernels = "support.toy_kernels"

    def __init__(self, vendor_time=1.0, name="toy"):
        self.trials, self._vendor_time, self._name = [], vendor_time, name

    def name(self, index=0):
        return self._name

    def run_trial(self, trial):
        self.trials.append(trial)
        verdict = super().run_trial(trial)
        if verdict.microseconds is None:
            return verdict
        vendor_time = self._vendor_time / (100 if trial.mode.compiled else 1)
        return TrialResult(microseconds=vendor_time if "toy" in trial.module else 5.0)


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    _log.warning_once.cache_clear()


def choose(spec, device=None, **options):
    manager = OpManager(device or Toy(), HERE, **options)
    manager.resolve(SPECS.get(spec, spec))
    return manager.choices[0]


def test_the_fastest_wins_for_the_mode_in_use():
    assert choose("rms_norm", Toy(9.0)).backend == "reference"
    with torch.compiler.set_stance("force_eager"):
        choice = choose("rms_norm", Toy(9.0), mode=Mode(compiled=True))
    assert (choice.backend, choice.reason) == ("vendor", "the fastest in compiled mode")


def test_the_choice_is_made_once_and_cached_per_device():
    device = Toy()
    manager = OpManager(device, HERE)
    assert manager.resolve(SPECS["rms_norm"]) is manager.resolve(SPECS["rms_norm"])
    assert len(device.trials) == 2

    same, other = Toy(9.0), Toy(9.0, name="other")
    assert (choose("rms_norm", same).backend, same.trials) == ("vendor", [])
    assert choose("rms_norm", other).backend == "reference"
    assert choose("rms_norm", same, remeasure=True).backend == "reference"


@pytest.mark.parametrize("content", ["", "[1]", '{"speed": 1}', '{"microseconds": "x"}', "\xff"])
def test_a_damaged_cache_is_measured_again(content):
    choose("rms_norm")
    for path in store.folder().iterdir():
        path.write_bytes(content.encode("latin-1"))
    assert choose("rms_norm", Toy(9.0)).backend == "reference"


def test_an_unwritable_cache_is_no_error(monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", os.devnull)
    assert choose("rms_norm").backend == "vendor"


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        ("gemma_rms_norm", "disagrees with the reference"),
        ("rotary_embedding", "raised RuntimeError: RopeOperation setup failed"),
    ],
)
def test_a_bad_kernel_is_dropped_in_one_line_or_is_fatal(op, cause, capfd, monkeypatch):
    assert choose(op).backend == choose(op).backend == "reference"
    (line,) = capfd.readouterr().err.splitlines()
    assert f"vendor is dropped for {op}" in line
    assert cause in line

    monkeypatch.setenv("VLLM_FL_STRICT", "1")
    with pytest.raises(SetupError, match=cause):
        choose(op)


def test_declared_limits_spare_the_trial():
    device = Toy()
    half = Spec.of("rms_norm", torch.float16, size=64)
    assert choose(half, device).notes["vendor"] == "does not take float16"
    assert choose("silu_and_mul", device).notes["vendor"] == "is choosy"
    assert device.trials == []


@pytest.mark.parametrize("theirs", [TrialResult("raised X"), TrialResult(microseconds=50.0)])
def test_a_kernel_that_fails_or_lags_on_another_rank_is_not_used_here(theirs):
    def gather(ours):
        is_vendors = ours.get("trial") == TrialResult(microseconds=1.0)
        return [ours, ours | {"trial": theirs} if is_vendors else ours]

    assert choose("rms_norm", gather=gather).backend == "reference"


@pytest.mark.parametrize(
    ("variables", "op", "backend"),
    [
        (dict(VLLM_FL_PREFER="vendor"), "rms_norm", "vendor"),
        (dict(VLLM_FL_PREFER=" Reference "), "rms_norm", "reference"),
        (dict(VLLM_FL_PREFER="flagos"), "rms_norm", "vendor"),
        (dict(VLLM_FL_PER_OP="rms_norm=flaggems|vendor:cpu;x=reference"), "rms_norm", "vendor"),
        (dict(VLLM_FL_PER_OP="rms_norm=vendor:cuda"), "rms_norm", "reference"),
        (dict(VLLM_FL_PREFER="vendor", VLLM_FL_DENY_VENDORS="cuda,cpu"), "rms_norm", "reference"),
        (dict(VLLM_FL_PREFER="vendor", VLLM_FL_DENY_VENDORS="cuda"), "rms_norm", "vendor"),
        (dict(VLLM_FL_PREFER="vendor", VLLM_FL_ALLOW_VENDORS="cuda"), "rms_norm", "reference"),
        (dict(VLLM_FL_PREFER="vendor", VLLM_FL_ALLOW_VENDORS="CPU"), "rms_norm", "vendor"),
        (dict(VLLM_FL_PER_OP="rms_norm=vendor"), "fused_add_rms_norm", "vendor"),
        (
            dict(VLLM_FL_PER_OP="rms_norm=reference", VLLM_FL_PREFER="vendor"),
            "rms_norm",
            "reference",
        ),
        (dict(VLLM_FL_PER_OP="rms_norm=flagos"), "rms_norm", "reference"),
        (dict(VLLM_FL_TRIAL="0"), "rotary_embedding", "vendor"),
    ],
)
def test_the_variables_outrank_the_clock(monkeypatch, variables, op, backend):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert choose(op, Toy(9.0)).backend == backend


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (dict(VLLM_FL_PREFER="fast"), "VLLM_FL_PREFER names 'fast', which is none of"),
        (dict(VLLM_FL_PER_OP="rms_norm"), "has the entry 'rms_norm'; write entries as"),
        (dict(VLLM_FL_PER_OP="rms_norm=vendr"), "VLLM_FL_PER_OP names 'vendr'"),
        (dict(VLLM_FL_FLAGOS_WHITELIST="mm", VLLM_FL_FLAGOS_BLACKLIST="add"), "are both set"),
    ],
)
def test_a_malformed_variable_is_named(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=message):
        Policy.read()


def test_the_digest_follows_the_choices():
    def digest(device):
        manager = OpManager(device, HERE, remeasure=True)
        manager.resolve(SPECS["rms_norm"])
        return manager.digest()

    assert digest(Toy(1.0)) == digest(Toy(2.0)) != digest(Toy(9.0))


@pytest.mark.parametrize("op", SPECS)
def test_every_operation_traces_whole_under_torch_compile(op):
    operation = OpManager(Toy(), HERE).resolve(SPECS[op])
    ours, theirs = (Samples(SPECS[op], HERE)(5) for _ in range(2))
    torch._dynamo.reset()
    compiled = torch.compile(lambda *args: operation(*args), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*ours), operation(*theirs))


def test_the_command_says_what_and_why(capsys):
    assert cli.main(["ops", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [choice["op"] for choice in report["operators"]] == [*SPECS, "attention", "linear"]
    assert cli.main(["ops"]) == 0
    assert "rms_norm(" in (text := capsys.readouterr().out)
    assert "flagos     its Triton kernels do not run on cpu" in text
    assert cli.main(["ops", "--last"]) == 2
    assert "no engine has recorded its choices" in capsys.readouterr().err


def test_where_flaggems_cannot_load_we_say_so_once(capfd):
    class WithTriton(CPU):
        vendor_kernels = None

        def runs_triton(self):
            return True

    _log.info_once.cache_clear()
    assert {choose(op, WithTriton()).backend for op in SPECS} == {"reference"}
    assert capfd.readouterr().err.count("running on without it") == 1
