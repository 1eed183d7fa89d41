"""What a trial finds over several starts. Both clocks are scripted."""

import types

import pytest
import torch

from vllm_fl import _log
from vllm_fl.devices.cpu.device import CPU
from vllm_fl.ops import OpManager, Spec, backends, store, trial
from vllm_fl.ops.backends import flagos, reference
from vllm_fl.ops.kernel import Kernel, UnavailableError

pytestmark = pytest.mark.vllm

SPEC = Spec.of("silu_and_mul", torch.float32, size=8)
HOUR, DAY = 3600, 24 * 3600


class Machine(CPU):
    """Its vendor's kernel is twice as fast as the reference, after what ``mishap`` does."""

    vendor_kernels = "scripted"

    def __init__(self):
        self.now, self.vendor_trials = 0.0, 0
        self.mishap = lambda tokens: None

    def kernels(self, module):
        def gate(x):
            self.now += 1e-5 if module == self.vendor_kernels else 2e-5
            if module == self.vendor_kernels:
                self.mishap(len(x))
            return reference.silu_and_mul(x)

        return {SPEC.op: Kernel(SPEC.op, gate)}

    def run_trial(self, job):
        self.vendor_trials += job.module == self.vendor_kernels
        try:
            return super().run_trial(job)
        except SystemExit:  # as Ascend's child process reports it
            return trial.TrialResult("ended its process: RopeOperation setup failed")

    def start(self, after=1, **options):
        self.now += after
        manager = OpManager(self, torch.device("cpu"), **options)
        manager.resolve(SPEC)
        return manager.choices[0]

    def fail_with(self, error):
        def mishap(tokens):
            raise error

        self.mishap = mishap

    def mend(self):
        self.mishap = lambda tokens: None


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    machine = Machine()
    clock = types.SimpleNamespace(time=lambda: machine.now, perf_counter=lambda: machine.now)
    for module in (store, trial):
        monkeypatch.setattr(module, "time", clock, raising=False)
    monkeypatch.setattr(backends, "kernels", machine.kernels)
    _log.warning_once.cache_clear()
    return machine


def test_one_exception_is_forgotten_by_the_next_start(machine):
    machine.fail_with(RuntimeError("CUBLAS_STATUS_NOT_INITIALIZED"))
    assert machine.start().backend == "reference"
    machine.mend()
    assert machine.start().backend == "vendor"


def test_a_lack_of_memory_is_never_held_against_a_kernel(machine):
    machine.fail_with(RuntimeError("Triton Error [CUDA]: out of memory"))
    assert [machine.start().backend for _ in range(3)] == ["reference"] * 3
    machine.mend()
    assert machine.start().backend == "vendor"


@pytest.mark.parametrize(("error", "trials"), [(RuntimeError("no kernel"), 2), (SystemExit(), 1)])
def test_a_failure_that_stays_is_tried_ever_more_seldom_but_not_never(machine, error, trials):
    machine.fail_with(error)
    assert {machine.start(after=HOUR).backend for _ in range(10)} == {"reference"}
    assert machine.vendor_trials == trials
    for _ in range(60):
        machine.start(after=DAY)
    assert machine.vendor_trials == trials + 2
    machine.mend()
    assert machine.start(after=90 * DAY).backend == "vendor"


def test_one_that_leaves_the_device_unusable_is_not_tried_at_the_next_start(machine, monkeypatch):
    def synchronize():
        raise RuntimeError("an illegal memory access was encountered")

    machine.fail_with(RuntimeError("an illegal memory access was encountered"))
    monkeypatch.setattr(torch.cpu, "synchronize", synchronize)
    machine.start()
    machine.start()
    assert machine.vendor_trials == 1


def test_ranks_that_fail_together_count_once(machine):
    job = trial.Trial(SPEC, "scripted", "cpu", None)
    for rank in [store.TrialCache("card") for _ in range(2)]:
        machine.now += 1
        rank.put(job, trial.failure(RuntimeError("busy"), "cpu"))
        assert "busy" in rank.get(job).problem
    machine.now += 1
    assert store.TrialCache("card").get(job) is None


def compiling_for_each(machine, key):
    compiled = set()

    def mishap(tokens):
        machine.now += 0.3 * (key(tokens) not in compiled)
        compiled.add(key(tokens))

    return mishap


def test_a_kernel_that_compiles_for_each_token_count_loses_however_fast(machine):
    machine.mishap = compiling_for_each(machine, lambda tokens: tokens)
    for choice in (machine.start(), machine.start()):
        assert choice.backend == "reference"
        assert choice.notes["vendor"] == "10.0 us, but stalls 300 ms at each new token count"
    assert machine.vendor_trials == 1


@pytest.mark.parametrize(
    "key", [int.bit_length, lambda tokens: tokens % 16 == 0, lambda tokens: tokens == 31]
)
def test_one_that_compiles_for_a_few_kinds_of_count_still_wins(machine, key):
    machine.mishap = compiling_for_each(machine, key)
    assert machine.start().backend == "vendor"


def test_an_old_flaggems_is_named_and_not_imported(tmp_path, monkeypatch):
    (tmp_path / "flag_gems-4.2.0.dist-info").mkdir()
    (tmp_path / "flag_gems-4.2.0.dist-info" / "METADATA").write_text("Version: 4.2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(flagos, "_import", flagos._import.__wrapped__)
    with pytest.raises(UnavailableError, match=r"FlagGems 4\.2\.0 is too old: .* needs 5\.0 or"):
        flagos.gems()
