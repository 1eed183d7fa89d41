"""The CPU's kernels on machines that make them hard to build, and the heap that they work on."""

import pytest

from support.processes import python

pytestmark = pytest.mark.vllm

MULTIPLY = """
import torch
from vllm_fl.devices.cpu import linear

with torch.profiler.profile() as profile:
    y = linear.linear(torch.ones(1, 256), torch.ones(256, 256))
assert (y == 256).all()
print("torch's" if any("linear" in event.name for event in profile.events()) else "ours")
"""


def multiply(before="", **env):
    process = python("-c", before + MULTIPLY, **env)
    assert process.returncode == 0, process.stderr
    return process


def test_without_numba_it_says_so_and_runs_on():
    process = multiply("import sys; sys.modules['numba'] = None")
    assert process.stdout.split()[-1] == "torch's"
    assert "slower without our numba kernels" in process.stderr


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_the_operator_cache_does_not_outlive_numba():
    ops = "from vllm_fl.cli import main; main('ops --dtype float32 --hidden-size 256'.split())"
    runs = [
        python("-c", f"import sys; {first}; {ops}") for first in (0, "sys.modules['numba']=None")
    ]
    assert [run.returncode for run in runs] == [0, 0], runs[1].stderr
    assert ["needs numba" in run.stdout for run in runs] == [False, True]


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_a_kernel_is_kept_on_disk_and_a_damaged_one_is_built_again(tmp_path):
    env = dict(NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")
    assert "data saved" in multiply(**env).stdout
    again = multiply(**env).stdout
    assert "data loaded" in again
    assert again.split()[-1] == "ours"
    (code,) = tmp_path.rglob("gemv.multiply*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    assert multiply(**env).stdout.split()[-1] == "ours"


FAULTS = """
import resource
from vllm_fl.devices.cpu import host

host.keep_freed_memory()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 24 * 2**20 for _ in range(4)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.parametrize(
    "env",
    [{}, {"MALLOC_TRIM_THRESHOLD_": "0"}, {"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=0"}],
    ids=["default", "variable", "tunable"],
)
def test_freed_memory_is_reused_unless_the_user_has_tuned_the_allocator(env):
    faults = int(python("-c", FAULTS, **env).stdout)
    assert (faults < 20) == (not env)
