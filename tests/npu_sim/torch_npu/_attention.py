"""The vendor's attention operators. See ``_operators`` for where the limits come from."""

import torch

from ._chip import family, require
from ._memory import FRACTAL_NZ, ND, format_of
from ._operators import ATB_CHIPS, HALVES, LARGE_CHIPS, chip_dtypes, operator, require_dtype


def _pages(cache, heads, size):
    """A view of an ATB cache that starts with ``[blocks, block_size]``."""
    require(cache.is_contiguous() and cache.dim() == 4, "a cache must be dense, with four axes")
    if family() == "310P":
        require(format_of(cache) == FRACTAL_NZ, "a cache must be FRACTAL_NZ")
        require(size % 16 == 0, "the head size must be a multiple of 16")
        require(cache.shape[1::2] == (heads * size // 16, 16), "[blocks, hidden / 16, block, 16]")
        cache = cache.transpose(1, 2)
    else:
        require(
            format_of(cache) == ND and cache.shape[2:] == (heads, size), "[blocks, block, N, D]"
        )
    require(cache.shape[1] % 16 == 0, "the block size must be a multiple of 16")
    return cache


def _context(pages, blocks, length, heads):
    count = -(-length // pages.shape[1])
    require(blocks.dtype == torch.int32, "block_table must be int32")
    require(0 < count <= len(blocks), "block_table is too narrow, or a context is empty")
    require(0 <= blocks[:count].min() <= blocks[:count].max() < len(pages), "no such block")
    return pages[blocks[:count]].flatten(0, 1)[:length].reshape(length, heads, -1).float()


def _attend(query, key, value, scale, bias=0):
    require(query.shape[1] % key.shape[1] == 0, "the key heads must divide the query heads")
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * scale + bias
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


@operator(*ATB_CHIPS, atb="ReshapeAndCacheOperation")
def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    require_dtype(chip_dtypes(HALVES), key, value, key_cache, value_cache)
    require(slot_indices.dtype == torch.int32, "slots must be int32")
    require(key.dim() == 3 and len(slot_indices) == len(key), "one slot for each of [T, N, D]")
    for rows, cache in ((key, key_cache), (value, value_cache)):
        pages = _pages(cache, *rows.shape[1:])
        blocks, size = pages.shape[:2]
        require(0 <= slot_indices.min() <= slot_indices.max() < blocks * size, "no such slot")
        pages[slot_indices // size, slot_indices % size] = rows.reshape(-1, *pages.shape[2:])


def _paged(query, caches, heads, kv_heads, scale, table, lengths, counts, out, bias=None):
    require_dtype(chip_dtypes(HALVES), query, *caches, out)
    require(out.is_contiguous() and out.shape == query.shape, "out must be dense, like query")
    require(query.dim() == 3 and query.shape[1] == heads, "query must be [T, N, D]")
    size = query.shape[2]
    keys, values = (_pages(cache, kv_heads, size) for cache in caches)
    require(size <= 256 and keys.shape[1] * size <= 128 * 128, "block_size * head_size <= 16384")
    require(lengths.dtype == torch.int32, "context_lens must be int32")
    require(len(table) == len(lengths) == len(counts) <= 2000, "one row each, for 2,000 at most")
    require(sum(counts) == len(query), "the lengths must add up to the queries")
    start = 0
    for blocks, length, count in zip(table, lengths.tolist(), counts, strict=True):
        require(count <= length, "a request has more queries than keys")
        rows = slice(start, start + count)
        context = (_context(pages, blocks, length, kv_heads) for pages in (keys, values))
        out[rows] = _attend(
            query[rows], *context, scale, 0 if bias is None else bias[rows, :length]
        )
        start += count


@operator(
    *ATB_CHIPS,
    atb="PagedAttentionOperation",
    on_cpu=lambda: () if family() == "310P" else ("context_lens",),
)
def _npu_paged_attention(
    query, key_cache, value_cache, num_kv_heads, num_heads, scale_value, block_table, context_lens,
    out,
):  # fmt: skip
    caches, counts = (key_cache, value_cache), [1] * len(query)
    _paged(
        query, caches, num_heads, num_kv_heads, scale_value, block_table, context_lens, counts, out
    )


@operator("310P", atb="PagedAttentionOperation", on_cpu=lambda: ("seq_len",))
def _npu_paged_attention_splitfuse(
    query, key_cache, value_cache, block_table, context_lens, mask, seq_len, num_kv_heads,
    num_heads, scale_value, out,
):  # fmt: skip
    require_dtype([torch.float16], mask)
    require(format_of(mask) == FRACTAL_NZ, "the mask must be FRACTAL_NZ")
    require(mask.dim() == 4 and mask.shape[::3] == (1, 16), "[1, keys / 16, tokens, 16]")
    require(mask.shape[2] == -(-len(query) // 16) * 16, "the mask's tokens are padded to 16")
    require(mask.shape[1] * 16 >= context_lens.max(), "the mask must cover every key")
    require(seq_len.dtype == torch.int32, "seq_len must be int32")
    caches, bias = (key_cache, value_cache), mask[0].transpose(0, 1).flatten(1).float()
    sizes = (num_heads, num_kv_heads, scale_value)
    _paged(query, caches, *sizes, block_table, context_lens, seq_len.tolist(), out, bias)


_SQUARE = torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1)
_ANY = 2**31 - 1


@operator(*LARGE_CHIPS)
def npu_fused_infer_attention_score(
    query, key, value, atten_mask=None, actual_seq_lengths=None, actual_seq_lengths_kv=None,
    block_table=None, num_heads=1, scale=1.0, pre_tokens=_ANY, next_tokens=_ANY, input_layout="BSH",
    num_key_value_heads=0, sparse_mode=0, block_size=0,
):  # fmt: skip
    require(input_layout == "BSH" and block_table is not None, "only paged BSH is simulated")
    require_dtype(HALVES, query, key, value)
    require(all(x.is_contiguous() and x.dim() == 3 for x in (query, key, value)), "dense, 3 axes")
    batch, queries, hidden = query.shape
    kv_heads, size = num_key_value_heads or num_heads, hidden // num_heads
    require(num_heads <= 256 and num_heads // kv_heads <= 64, "N <= 256, 64 to a key head")
    require(size <= 512 and size % 16 == 0 and hidden < 65535, "D <= 512, aligned to 16")
    require(
        key.shape == value.shape == (len(key), block_size, kv_heads * size), "[blocks, block, H]"
    )
    require(len(block_table) == len(actual_seq_lengths_kv) == batch, "one row for each request")
    needed = sum(-(-length // block_size) for length in actual_seq_lengths_kv)
    require(needed <= len(key), "the cache has fewer blocks than the batch refers to")
    if queries == 1:  # the incremental kernel, which ignores sparse_mode and the query lengths
        require(block_size % 16 == 0 and block_size <= 512, "block_size is 16 to 512")
        require(key.numel() <= _ANY and max(actual_seq_lengths_kv) <= 262144, "too large")
        require(atten_mask is None, "masks are simulated only for several queries")
        counts, sparse_mode = [1] * batch, 0
    else:
        require(block_size in (128, 256, 384, 512), "block_size is a multiple of 128, up to 512")
        require(sparse_mode in (3, 4), "only sparse modes 3 and 4 are simulated")
        require(atten_mask is not None and atten_mask.equal(_SQUARE), "needs the 2,048 triangle")
        counts = actual_seq_lengths or [queries] * batch
    output = torch.full_like(query, torch.nan)  # nothing is promised of the padding
    for row, (count, length) in enumerate(zip(counts, actual_seq_lengths_kv, strict=True)):
        require(count <= min(queries, length), "a request has too many queries")
        positions = torch.arange(length, device="cpu")
        distance = positions[length - count :, None] - positions
        before, after = (pre_tokens, next_tokens) if sparse_mode == 4 else (_ANY, 0)
        bias = torch.where((distance <= before) & (distance >= -after), 0.0, -torch.inf)
        context = (_context(x, block_table[row], length, kv_heads) for x in (key, value))
        heads = query[row, :count].unflatten(1, (num_heads, size))
        output[row, :count] = _attend(heads, *context, scale, bias).flatten(1)
    return output, torch.zeros(1, device="cpu")
