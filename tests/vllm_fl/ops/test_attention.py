"""Sinks, images, encoders and MLA against torch's own attention under an explicit mask."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from vllm_fl.ops import Kernel, Spec
from vllm_fl.ops.attention.metadata import AttentionMetadata
from vllm_fl.ops.attention.mla import Expansion, MLAPages
from vllm_fl.ops.attention.pages import Heads, TorchPages, attend_encoder

pytestmark = pytest.mark.vllm

BLOCK, SCALE = 16, 0.3


def masked(query, key, value, mask):
    heads_first = (x.transpose(0, 1) for x in (query, key, value))
    found = F.scaled_dot_product_attention(*heads_first, mask, scale=SCALE, enable_gqa=True)
    return found.transpose(0, 1)


def step(start, stop, **more):
    return AttentionMetadata(
        [0, stop - start], [stop], torch.arange(50)[None], BLOCK, torch.arange(start, stop), **more
    )


def distances(length):
    return torch.arange(length)[:, None] - torch.arange(length)


@pytest.mark.parametrize("window", [None, 40])
def test_an_image_sees_itself_even_across_the_end_of_a_piece(window):
    torch.manual_seed(0)
    query, key, value = torch.randn(700, 4, 8), torch.randn(700, 2, 8), torch.randn(700, 2, 6)
    images, mask = [(3, 30), (31, 50), (500, 530)], distances(700) >= 0
    for first, last in images:
        mask[first : last + 1, first : last + 1] = True
    mask &= distances(700) < (window or 700)
    pages, output = TorchPages(torch.full((50, 2, BLOCK, 14), torch.nan)), torch.empty(700, 4, 6)
    whole = step(0, 700, mm_prefix_range={0: images})
    pages.write(whole, key, value)
    pages.attend(whole, query, Heads(4, SCALE, window), output)
    torch.testing.assert_close(output, masked(query, key, value, mask))


@pytest.mark.parametrize("window", [None, 5])
def test_an_encoder_keeps_requests_apart(window):
    torch.manual_seed(0)
    lengths = [1, 30, 600, 3, 28, 590, 200, 30]
    query, key, value = torch.randn(3, sum(lengths), 4, 8)
    batch = AttentionMetadata(
        [0, *accumulate(lengths)], lengths, None, BLOCK, torch.zeros(len(query))
    )
    output = torch.full_like(query, torch.nan)
    attend_encoder(batch, query, key, value, Heads(4, SCALE, window), output)
    requests = zip(*(x.split(lengths) for x in (query, key, value)), strict=True)
    expected = [masked(*x, distances(len(x[0])).abs() < (window or 600)) for x in requests]
    torch.testing.assert_close(output, torch.cat(expected))


def test_mla_equals_attention_over_expanded_keys_by_both_methods():
    torch.manual_seed(0)
    query, latent, rotated = torch.randn(90, 4, 12), torch.randn(90, 32), torch.randn(90, 1, 4)
    expansion = Expansion(torch.randn(4, 8, 32) / 6, torch.randn(4, 6, 32) / 6)
    plain, value = (torch.einsum("tr,hsr->ths", latent, w) for w in vars(expansion).values())
    key = torch.cat((plain, rotated.expand(-1, 4, -1)), dim=-1)
    pages, output = MLAPages(torch.full((50, BLOCK, 36), torch.nan)), torch.empty(90, 4, 6)
    for start, stop in [(0, 40), (40, 43), (43, 44), (44, 90)]:
        rows, current = slice(start, stop), step(start, stop)
        pages.write(current, latent[rows], rotated[rows])
        pages.attend(current, query[rows], expansion, Heads(4, SCALE), output[rows])
    assert (expansion.pays_for(3), expansion.pays_for(40)) == (False, True)
    torch.testing.assert_close(output, masked(query, key, value, distances(90) >= 0))


def test_a_kernel_gets_only_the_forms_that_it_names():
    spec = Spec.of("attention", torch.float32, sinks=True)
    assert Kernel("attention", TorchPages).refusal(spec) == "does not take attention sinks"
    assert Kernel("attention", TorchPages, extras=("sinks",)).refusal(spec) is None
