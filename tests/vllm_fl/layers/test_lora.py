"""Applying adapters takes memory by the token's row, and not by the token's matrix."""

import pytest
import torch
from vllm.lora.layers import LoRAMapping

from vllm_fl.layers.lora import TorchPunicaWrapper

pytestmark = pytest.mark.vllm


def test_no_tensor_holds_a_matrix_for_each_token_and_a_broken_adapter_spoils_only_its_own():
    torch.manual_seed(0)
    ids, size, rank = (7, 0, 9, 7) * 100 + (9,) * 100, 128, 16
    a, b = torch.randn(3, 1, rank, size), torch.randn(3, 1, size, rank)
    b[1] = torch.nan
    x, y = torch.randn(len(ids), size), torch.zeros(len(ids), size)
    adapters = TorchPunicaWrapper(len(ids), 8, torch.device("cpu"))
    adapters.update_metadata(LoRAMapping(ids, (), is_prefill=True), [9, 4, 7], 4, 50)
    with torch.profiler.profile(profile_memory=True) as profile:
        adapters.add_lora_linear(y, x, (a,), (b,), 0.5, (size,))
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= x.nbytes
    merged = {0: torch.zeros(size, size), 9: b[0, 0] @ a[0, 0], 7: b[2, 0] @ a[2, 0]}
    expected = torch.stack([0.5 * merged[n] @ row for n, row in zip(ids, x, strict=True)])
    torch.testing.assert_close(y, expected, atol=1e-3, rtol=0)
