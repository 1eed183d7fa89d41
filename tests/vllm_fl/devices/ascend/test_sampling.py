"""How a token is drawn on Ascend, and the pieces of the runner that the chip lacks."""

import pytest
import torch

from support import npu

pytestmark = pytest.mark.vllm

DRAWS = 4000


def probabilities(size):
    """A few likely tokens, in different blocks and at both ends, among impossible ones."""
    tokens = torch.tensor([0, 1, 63, size // 2, size - 2, size - 1])
    return torch.zeros(size).index_copy_(0, tokens, torch.tensor([1, 2, 3, 4, 5, 25]) / 40)


def draw(size):
    from vllm_fl.devices.ascend import sampling

    rows, counting = probabilities(size).npu().expand(200, -1), torch.arange(DRAWS).view(-1, 200)
    same = torch.full((200,), -7)
    by_seed = [sampling.draw(rows, seeds, same) for seeds in counting]
    by_position = [sampling.draw(rows, same, positions) for positions in counting]
    return [torch.cat(drawn).cpu().bincount(minlength=size) for drawn in (by_seed, by_position)]


@pytest.mark.parametrize("size", [130, 4500])
def test_draws_follow_the_probabilities(size):
    expected = probabilities(size) * DRAWS
    for counts in npu.run(draw, "310P", size).value:
        assert (counts > 0).equal(expected > 0)
        chi_square = ((counts - expected) ** 2 / expected).nansum()
        assert chi_square < 20.5  # 5 degrees of freedom, one in a thousand


def draw_with_generators():
    from vllm_fl.devices.ascend.sampling import random_sample

    def seeded(seed):
        return torch.Generator("npu").manual_seed(seed)

    flat = torch.full((3, 5000), 1 / 5000, device="npu")
    generator = seeded(-1)
    first, second = (random_sample(flat, {1: generator}).tolist() for _ in range(2))
    generator.set_offset(generator.get_offset() - 4)  # as vLLM does after a partial prefill
    repeated = random_sample(flat, {0: generator, 2: seeded(-1)}).tolist()
    return first, second, repeated


def test_a_seed_repeats_in_any_row_and_can_be_wound_back():
    first, second, repeated = npu.run(draw_with_generators, "310P").value
    assert len({*first, *second}) == 6
    assert (repeated[0], repeated[2]) == (second[1], first[1])


FILLS = [(0, [2, 0, 2], 7), (-1, [-1, 3], -9), (1, [], 1)]


def fill():
    from vllm_fl.devices.ascend.torch_fixes import index_fill_

    tensors = [torch.arange(15, dtype=torch.int32).view(3, 5).npu() for _ in FILLS]
    for tensor, (dim, index, value) in zip(tensors, FILLS, strict=True):
        index_fill_(None, tensor, dim, torch.tensor(index).long().npu(), value)
    return [tensor.cpu() for tensor in tensors]


def test_the_310ps_index_fill_equals_torchs():
    for found, (dim, index, value) in zip(npu.run(fill, "310P").value, FILLS, strict=True):
        start = torch.arange(15, dtype=torch.int32).view(3, 5)
        assert found.equal(start.index_fill_(dim, torch.tensor(index).long(), value))


def add(has_index_add):
    from vllm_fl.triton_fallbacks import tensors

    tensors.has_index_add = has_index_add
    table = torch.zeros(2, 5, device="npu")[:, :3]
    # The last four are out of range, as stop_token_ids may be.
    rows, columns = torch.tensor([[1, 0, 1, 0, 0, 1, 1], [2, 0, 2, 5, -1, 3, -5]], device="npu")
    tensors.add_at(table, rows, columns, torch.tensor([1, 2, 4, *[-torch.inf] * 4], device="npu"))
    return table.tolist()


@pytest.mark.parametrize("has_index_add", [True, False])
def test_counting_works_also_where_index_add_failed_its_trial(has_index_add):
    outcome = npu.run(add, "310P", has_index_add)
    assert outcome.value == [[2, 0, 0], [0, 0, 5]]
    assert ("aclnnIndexAdd" in {use.kernel for use in outcome.uses}) == has_index_add


def record_on_a_generic_stream():
    from vllm_fl.devices.ascend.torch_module import Event

    torch.npu.set_device(0)
    event = Event()
    for stream in (torch.accelerator.current_stream(), torch.Stream("npu"), torch.npu.Stream()):
        event.record(stream)
        event.wait(stream)
    with pytest.raises(TypeError, match="takes an NPU's stream, not 'stream'"):
        event.record("stream")
    return event.query()


def test_an_event_takes_torchs_own_streams():
    assert npu.run(record_on_a_generic_stream, "A2").value is True
