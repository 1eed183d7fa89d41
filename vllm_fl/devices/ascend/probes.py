"""Probes for the ``npu.*`` patches that replace a computation. They need an NPU.

Most of those patches keep an operator off the AI CPU. So each probe compares the result with
transformers' or with torch's on the host, and fails if such an operator was called on the way.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_fl.devices.ascend import chips

_SLOW = ("scatter", "scatter_", "scatter_add_", "index_put_", "exponential_", "__rshift__")


class _Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(getattr(each, "is_npu", False) for each in args):
            self.names.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@contextmanager
def _on_ai_core() -> Iterator[None]:
    chips.npu().set_device(0)
    torch.manual_seed(0)
    with _Calls() as calls:
        yield
    assert calls.names.isdisjoint(_SLOW), f"it calls {', '.join(calls.names.intersection(_SLOW))}"


def top_k_top_p() -> None:
    """Probe: top-k and top-p match transformers."""
    from vllm_fl.probes import sampling

    with _on_ai_core():
        sampling.top_k_top_p()


def token_counts() -> None:
    """Probe: the penalties' token counts match ``torch.bincount``."""
    count = pkgutil.resolve_name("vllm.model_executor.layers.utils:get_token_bin_counts_and_mask")
    with _on_ai_core():
        tokens = torch.randint(0, 11, (3, 20))  # 10 is padding
        counts, mask = (each.cpu() for each in count(tokens.to("npu"), 10, 3))
    expected = torch.stack([row.bincount(minlength=11)[:10] for row in tokens])
    torch.testing.assert_close((counts.long(), mask), (expected, expected > 0))


def _processed(name: str, **state: object) -> torch.Tensor:
    """Apply one of vLLM's logits processors to zeros, at tokens 1 and 4 of the second row."""
    processor = pkgutil.resolve_name(f"vllm.v1.sample.logits_processor.builtin:{name}")
    with _on_ai_core():
        places = tuple(torch.tensor([[1, 1], [1, 4]], dtype=torch.int32).to("npu"))
        given = {key: torch.tensor(value).to("npu") for key, value in state.items()}
        lists = dict(biases={1: {}}, min_toks={1: ()})
        self = SimpleNamespace(logits_slice=places, **lists, **given)
        found: torch.Tensor = processor.apply(self, torch.zeros(2, 6, device="npu")).cpu()
    assert not found[0].any()
    return found[1:]


def logit_bias() -> None:
    """Probe: ``logit_bias`` matches transformers."""
    theirs = transformers.SequenceBiasLogitsProcessor({(1,): 2.0, (4,): -0.5})
    found = _processed("LogitBiasLogitsProcessor", bias_tensor=[2.0, -0.5])
    torch.testing.assert_close(found, theirs(torch.tensor([[0]]), torch.zeros(1, 6)))


def min_tokens() -> None:
    """Probe: ``min_tokens`` matches transformers."""
    theirs = transformers.MinLengthLogitsProcessor(9, [1, 4])
    found = _processed("MinTokensLogitsProcessor", neg_inf_tensor=-torch.inf)
    torch.testing.assert_close(found, theirs(torch.tensor([[0]]), torch.zeros(1, 6)))


def random_sample() -> None:
    """Probe: Model Runner V1's sampler draws from the right distribution."""
    sample = pkgutil.resolve_name("vllm.v1.sample.ops.topk_topp_sampler:random_sample")
    with _on_ai_core():
        _assert_fair(sample(_chances().to("npu").repeat(_DRAWS, 1), {}))


def gumbel_sample() -> None:
    """Probe: Model Runner V2's sampler draws from the right distribution."""
    sampler = pkgutil.resolve_name("vllm.v1.worker.gpu.sample.sampler")
    from vllm_fl.devices.ascend.sampling import note_batch

    rows = torch.arange(_DRAWS)
    states = dict(temperature=torch.ones(_DRAWS), seeds=rows * 77)
    self = SimpleNamespace(**{key: SimpleNamespace(np=x.numpy()) for key, x in states.items()})
    batch = SimpleNamespace(idx_mapping_np=rows.numpy(), seq_lens_cpu_upper_bound=rows * 0 + 5)

    def draw(_: object, logits: torch.Tensor, batch: object) -> Any:
        given = (each.to("npu") for each in (rows, *states.values(), rows * 0 + 4))
        return sampler.gumbel_sample(logits, *given, False, False)

    with _on_ai_core():
        logits = _chances().log().to("npu").repeat(_DRAWS, 1)
        _assert_fair(note_batch(draw, SimpleNamespace(sampling_states=self), logits, batch))


_DRAWS = 1000


def _chances() -> torch.Tensor:
    """Return a distribution with a few likely tokens, in different blocks and at both ends."""
    tokens = torch.tensor([0, 1, 63, 65, 128, 129])
    return torch.zeros(130).index_copy_(0, tokens, torch.tensor([1, 2, 3, 4, 5, 25]) / 40)


def _assert_fair(drawn: torch.Tensor) -> None:
    counts, expected = drawn.cpu().bincount(minlength=130), _chances() * _DRAWS
    assert (counts > 0).equal(expected > 0)
    # Pearson's test with 5 degrees of freedom, at one in a thousand.
    assert ((counts - expected) ** 2 / expected).nansum() < 20.5


def exact_gelu() -> None:
    """Probe: float32 GELU matches the CPU's."""
    x = torch.linspace(-4, 4, 99)
    with _on_ai_core():
        torch.testing.assert_close(F.gelu(x.to("npu")).cpu(), F.gelu(x))


def image_rows() -> None:
    """Probe: image embeddings are merged into the right rows."""
    merge = pkgutil.resolve_name("vllm.model_executor.models.utils:_merge_multimodal_embeddings")
    with _on_ai_core():
        text, image, mask = torch.randn(6, 4), torch.randn(3, 4), torch.arange(6) % 2 == 1
        found = merge(text.to("npu"), [image.to("npu")], mask).cpu()
    torch.testing.assert_close(found, text.masked_scatter(mask[:, None], image))
