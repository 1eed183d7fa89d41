"""The stand-in and its table can fail a run."""

import pytest
import torch

from cann import table
from support import npu
from support.releases import NEWEST

pytestmark = [pytest.mark.vllm, pytest.mark.nightly(also_in_ci=[NEWEST])]


def misuse(what):
    torch.npu.set_device(0)
    torch.npu.set_compile_mode(jit_compile=False)
    torch.distributed.init_process_group(
        "hccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    ours = torch.ones(2, 1, dtype=torch.int64, device="npu")
    {
        "shift": lambda: ours.int() >> torch.arange(4, dtype=torch.int32, device="npu"),
        "mixed devices": lambda: ours + torch.ones(2),
        "broadcast": lambda: torch.distributed.broadcast(ours, 0),
        "all-reduce": lambda: torch.distributed.all_reduce(ours),
        "host tensor": lambda: torch.distributed.all_reduce(ours.cpu()),
        "index_fill_": lambda: ours.int().index_fill_(0, ours[0], 0),
        "exponential_": lambda: ours.float().exponential_(),
        "new dtype": lambda: ours.to(torch.int16) * 2,
        "on the host": lambda: torch.fmax(ours.float(), ours.float()),
    }[what]()


@pytest.mark.parametrize(
    ("chip", "what", "message"),
    [
        ("A2", "shift", "the result has the shape (2, 4), and out has (2, 1)"),
        ("A2", "mixed devices", "Expected all tensors to be on the same device"),
        ("A2", "host tensor", "No backend type associated with device type cpu"),
        ("310P", "broadcast", "the 310P has no such kernel"),
        ("310P", "all-reduce", "the 310P has no such kernel for int64"),
        ("310P", "exponential_", "the 310P has no such kernel"),
        ("310P", "index_fill_", "the 310P has no such kernel"),
    ],
)
def test_what_a_chip_would_reject_is_rejected(chip, what, message):
    outcome = npu.run(misuse, chip, what)
    assert outcome.status != 0
    assert message in outcome.output


@pytest.mark.parametrize(
    ("what", "line"),
    [
        ("new dtype", r"unlisted: aten::mul as aclnnMuls\(int16\)"),
        ("on the host", "absent: aten::fmax"),
    ],
)
def test_what_is_not_in_the_table_fails_the_test(what, line):
    outcome = npu.run(misuse, "A2", what)
    assert outcome.status == 0, outcome.output
    with pytest.raises(AssertionError, match=line):
        npu.assert_reviewed(outcome.uses, "A2")


def test_every_row_cites_its_source():
    assert [name for name, row in table.ROWS.items() if not row["source"]] == []
