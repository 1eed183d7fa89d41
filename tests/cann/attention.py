"""The vendor's attention kernels. See ``vendor`` for where the limits come from."""

import ctypes
from itertools import pairwise

import torch

from cann import ledger
from cann.calls import call, kernel
from cann.operands import require
from cann.vendor import alike, operation

_OWN_MASK, _FIXED_MASK = 3, 5
_KEYS_ONLY = 1
_ANY = 2**31 - 1
_TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1)


def _dense(operand):
    """ATB is told no storage shape: it takes the memory for what the axes say."""
    return operand.raw.view(operand.shape)


def _pages(operand, heads, size):
    """A view of an ATB cache that starts with ``[blocks, block_size]``."""
    cache = _dense(operand)
    require(cache.dim() == 4, "a cache has four axes")
    if ledger.chip() == "310P":
        require(operand.fractal, "a cache must be FRACTAL_NZ")
        require(size % 16 == 0, "the head size must be a multiple of 16")
        require(cache.shape[1::2] == (heads * size // 16, 16), "[blocks, hidden / 16, block, 16]")
        cache = cache.transpose(1, 2)
    else:
        require(not operand.fractal and cache.shape[2:] == (heads, size), "[blocks, block, N, D]")
    require(cache.shape[1] % 16 == 0, "the block size must be a multiple of 16")
    return cache


def _context(pages, blocks, length, heads):
    count = -(-length // pages.shape[1])
    require(blocks.dtype == torch.int32, "block_table must be int32")
    require(0 < count <= len(blocks), "block_table is too narrow, or a context is empty")
    require(0 <= blocks[:count].min() <= blocks[:count].max() < len(pages), "no such block")
    rows = pages[blocks[:count]].reshape(count * pages.shape[1], heads, -1).float()
    # The worst case: the rest of the last block is loaded too, and only its weights are zero.
    return rows[:length] + (rows[length:] * 0).sum(0)


def _scores(query, key, scale, bias):
    require(query.shape[1] % key.shape[1] == 0, "the key heads must divide the query heads")
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return torch.einsum("qhd,khd->hqk", query.float(), key) * scale + bias


def _attend(query, key, value, scale, bias=0):
    weights = _scores(query, key, scale, bias).softmax(-1)
    value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    return torch.einsum("hqk,khd->qhd", weights, value)


def _band(queries, keys, before=_ANY, after=0):
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return torch.where((distance <= before) & (distance >= -after), 0.0, -torch.inf)


@operation("ReshapeAndCacheOperation", "4xi")
def write_cache(form, *operands):
    keys_only = form == _KEYS_ONLY
    count = 1 if keys_only else 2
    require(not keys_only or ledger.chip() != "310P", "the 310P writes keys only with values")
    alike(*operands[: 2 * count])
    key, slots = operands[0], operands[2 * count].value
    require(slots.dtype == torch.int32, "slots must be int32")
    require(len(key.shape) == 3 and len(slots) == key.shape[0], "one slot for each of [T, N, D]")
    for given, cache in zip(operands[:count], operands[count:], strict=False):
        rows = given.value
        pages = _pages(cache, *rows.shape[1:])
        blocks, size = pages.shape[:2]
        require(0 <= slots.min() <= slots.max() < blocks * size, "no such slot")
        pages[slots // size, slots % size] = rows.reshape(-1, *pages.shape[2:])


@operation("PagedAttentionOperation", "ifii32xI")
def paged_or_latent(heads, scale, kv_heads, mask_type, value_size, *operands):
    if not value_size:
        return _paged(heads, scale, kv_heads, mask_type, *operands)
    require(kv_heads == 1 and not mask_type, "MLA has one key head, and here no mask")
    return _latent(heads, scale, value_size, *operands)


def _latent(heads, scale, value_size, query, cache, table, lengths, out):
    """A key's first features are also its value."""
    require(ledger.chip() == "A2", "MLA is for the A2")
    alike(query, cache, out)
    require(len(query.shape) == 3 and query.shape[1] == heads, "query must be [T, N, D]")
    tokens, _, size = query.shape
    pages = _pages(cache, 1, size)
    require(out.shape == (tokens, heads, value_size), "out must be [T, N, mla_vheadsize]")
    require(value_size <= size <= 576, "mla_vheadsize <= D <= 576")
    require(size <= 256 or pages.shape[1] <= 128, "block_size <= 128 where D > 256")
    require(lengths.dtype == torch.int32 and lengths.on_host, "context_lens is int32, on the host")
    require(table.shape[0] == lengths.shape[0] == tokens <= 8192, "one row each, up to 8,192")
    for row, length in enumerate(lengths.value.tolist()):
        keys = _context(pages, table.value[row], length, 1)
        out.value[row] = _attend(query.value[row, None], keys, keys[..., :value_size], scale)[0]


def _paged(heads, scale, kv_heads, mask_type, query, key_cache, value_cache, table, lengths, *rest):
    *masking, out = rest
    alike(query, key_cache, value_cache, out)
    require(len(query.shape) == 3 and query.shape[1] == heads, "query must be [T, N, D]")
    require(out.shape == query.shape, "out must be like query")
    tokens, _, size = query.shape
    keys, values = (_pages(cache, kv_heads, size) for cache in (key_cache, value_cache))
    require(size <= 256 and keys.shape[1] * size <= 128 * 128, "block_size * head_size <= 16384")
    require(lengths.dtype == torch.int32, "context_lens must be int32")
    require(bool(lengths.on_host) != (ledger.chip() == "310P"), "context_lens is misplaced")
    counts, bias = [1] * tokens, lambda rows, length: 0
    if mask_type:
        # Reported to vllm-ascend from two chips with CANN 9.2.1.
        require(mask_type != _FIXED_MASK or lengths.value.max() <= 2048, "it would see later keys")
        counts, bias = _masking(mask_type, tokens, *masking)
    require(table.shape[0] == lengths.shape[0] == len(counts) <= 2000, "one row each, up to 2,000")
    require(sum(counts) == tokens, "the lengths must add up to the queries")
    start = 0
    for blocks, length, count in zip(table.value, lengths.value.tolist(), counts, strict=True):
        require(count <= length, "a request has more queries than keys")
        rows = slice(start, start + count)
        context = (_context(pages, blocks, length, kv_heads) for pages in (keys, values))
        out.value[rows] = _attend(query.value[rows], *context, scale, bias(rows, length))
        start += count


def _masking(mask_type, tokens, mask, counts):
    require(ledger.chip() == "310P" and mask.dtype == torch.float16, "a float16 mask, on the 310P")
    require(counts.on_host and counts.dtype == torch.int32, "seq_len is int32, on the host")
    values = _dense(mask)
    if mask_type == _FIXED_MASK:
        require(not mask.fractal and (values < -1000).equal(_TRIANGLE), "needs the 2,048 triangle")
        return counts.value.tolist(), lambda rows, length: _band(rows.stop - rows.start, length)
    require(mask_type == _OWN_MASK and mask.fractal, "the mask must be FRACTAL_NZ")
    require(mask.shape[::3] == (1, 16), "the mask is [1, keys / 16, tokens, 16]")
    require(mask.shape[2] == -(-tokens // 16) * 16, "the mask's tokens are padded to 16")
    bias = values[0].transpose(0, 1).flatten(1).float()
    return counts.value.tolist(), lambda rows, length: bias[rows, :length]


@kernel("ttt000t0dd--is-i---o", "FlashAttentionScore")
def flash(query, key, value, mask, scale, kept, heads, layout, sparse_mode):
    """What ``scaled_dot_product_attention`` becomes."""
    require(
        (layout, sparse_mode, kept) == ("BNSD", 0, 1), "the stand-in takes only BNSD with its mask"
    )
    alike(query, key, value)
    bias = torch.zeros(len(query), heads, query.shape[2], key.shape[2], dtype=torch.float32)
    if mask is not None:
        require(mask.shape[-2:] == bias.shape[-2:], "the mask needs a row for each query")
        bias.masked_fill_(mask, -torch.inf)
    requests = zip(*(x.transpose(1, 2).float() for x in (query, key, value)), bias, strict=True)
    return torch.stack([_attend(*x, scale, own) for *x, own in requests]).transpose(1, 2)


_FUSED = "ttt0ttt0000000t000000000{}idiisii-i-b--{}oo"


@kernel(_FUSED.format("", ""), "FusedInferAttentionScoreV2")
@kernel(_FUSED.format("000", ""), "FusedInferAttentionScoreV3")
@kernel(_FUSED.format("0000000", "--"), "FusedInferAttentionScoreV5")
def fused(
    query, keys, values, mask, counts, lengths, table, heads, scale, before, after, layout,
    kv_heads, sparse_mode, block_size, gives_totals,
):  # fmt: skip
    (key,), (value,) = keys, values
    alike(query, key, value)
    require(all(x.is_contiguous() and x.dim() == 3 for x in (query, key, value)), "dense, 3 axes")
    if layout == "TND":
        require(query.shape[1] == heads and sparse_mode in (0, 3, 4), "[T, N, D], and a known mode")
        require(mask.equal(_TRIANGLE) if sparse_mode else mask is None, "the mode's mask")
        band = {0: (_ANY, _ANY), 3: (), 4: (before, after)}[sparse_mode]
        if table is None:
            contexts = [(key[a:b], value[a:b]) for a, b in pairwise([0, *lengths])]
            sizes = query.shape[2], value.shape[2]
            require(len(set(sizes)) == 1 or sizes == (192, 128), "one D, or 192 with 128")
        else:
            _require_pages(key, value, table, lengths, block_size, kv_heads * query.shape[2])
            contexts = [
                [_context(x, blocks, length, kv_heads) for x in (key, value)]
                for blocks, length in zip(table, lengths, strict=True)
            ]
        output, totals = _packed(query, counts, contexts, scale, band)
        return output, totals if gives_totals else None
    require(layout == "BSH" and table is not None, "the stand-in takes only TND, and paged BSH")
    batch, queries, hidden = query.shape
    kv_heads, size = kv_heads or heads, hidden // heads
    require(heads <= 256 and heads // kv_heads <= 64, "N <= 256, 64 to a key head")
    require(size <= 512 and size % 16 == 0 and hidden < 65535, "D <= 512, aligned to 16")
    require(len(lengths) == batch, "a length for each request")
    _require_pages(key, value, table, lengths, block_size, kv_heads * size)
    if queries == 1:  # the incremental kernel, which ignores sparse_mode and the query lengths
        require(block_size % 16 == 0 and block_size <= 512, "block_size is 16 to 512")
        require(key.numel() <= _ANY and max(lengths) <= 262144, "too large")
        require(mask is None, "the stand-in takes masks only for several queries")
        counts, sparse_mode = [1] * batch, 0
    else:
        require(block_size in (128, 256, 384, 512), "block_size is a multiple of 128, up to 512")
        require(sparse_mode in (3, 4), "the stand-in has only the sparse modes 3 and 4")
        require(mask is not None and mask.equal(_TRIANGLE), "needs the 2,048 triangle")
        counts = counts or [queries] * batch
    output = torch.full_like(query, torch.nan)  # nothing is promised of the padding
    totals = torch.full((batch, heads, queries, 1), torch.nan, dtype=torch.float32)
    for row, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        require(count <= min(queries, length), "a request has too many queries")
        bias = _band(count, length, *((before, after) if sparse_mode == 4 else ()))
        context = [_context(x, table[row], length, kv_heads) for x in (key, value)]
        by_head = query[row, :count].unflatten(1, (heads, size))
        output[row, :count] = _attend(by_head, *context, scale, bias).flatten(1)
        if gives_totals:
            totals[row, :, :count, 0] = _scores(by_head, context[0], scale, bias).logsumexp(-1)
    return output, totals if gives_totals else None


def _require_pages(key, value, table, lengths, block_size, width):
    require(key.shape == value.shape == (len(key), block_size, width), "[blocks, B, H]")
    require(len(table) == len(lengths), "one row for each request")
    needed = sum(-(-length // block_size) for length in lengths)
    require(needed <= len(key), "the cache has fewer blocks than the batch refers to")


def _packed(query, ends, contexts, scale, band):
    """The manual names a few head sizes; vllm-ascend passes any but 512."""
    require(query.shape[2] <= 256 and query.shape[2] % 16 == 0, "D <= 256, aligned to 16")
    require(ends[-1] == len(query) and len(ends) == len(contexts) <= 4096, "ends that cover T")
    outputs, totals = [], []
    for (start, stop), (key, value) in zip(pairwise([0, *ends]), contexts, strict=True):
        bias = _band(stop - start, len(key), *band)
        outputs.append(_attend(query[start:stop], key.float(), value.float(), scale, bias))
        totals.append(_scores(query[start:stop], key.float(), scale, bias).logsumexp(-1).T)
    return torch.cat(outputs), torch.cat(totals)[..., None]


def _most_workspace(*arguments):
    ctypes.c_int64.from_address(arguments[-1]).value = 4096


for _name, _parts in {"V3": ("000", ""), "V5": ("0000000", "--")}.items():
    _signature = _FUSED.format(*_parts) + "i"
    call(_signature, f"aclnnFusedInferAttentionScore{_name}GetMaxWorkspaceSize")(_most_workspace)
