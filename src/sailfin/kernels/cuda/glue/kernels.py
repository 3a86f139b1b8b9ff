"""Plain Triton kernels for what lies between a decoder's linear layers.

Each lets the next kernel start at once, so that it can fetch its weights. Before `_wait`, a kernel may read only what
was written before the token began.
"""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import variants

SECTOR, GATE_BLOCK = tl.constexpr(variants.SECTOR), tl.constexpr(variants.GATE_BLOCK)
MERGED = tl.constexpr(12)  # splits in a round
LOG2_E, INFINITY = tl.constexpr(math.log2(math.e)), tl.constexpr(math.inf)
LOWEST = tl.constexpr(-1e30)  # a finite start for the running maximum, so that masked keys give 0 and not NaN
LEAST = tl.constexpr(1e-30)  # All of a row's keys may be padding.


@triton.jit
def _begin(V: tl.constexpr) -> None:
    if V.dependent:
        gdc_launch_dependents()


@triton.jit
def _wait(V: tl.constexpr) -> None:
    if V.dependent:
        gdc_wait()


@triton.jit
def _prefetch(source: tl.tensor, V: tl.constexpr) -> None:
    """A layer's weights push all else out of the cache."""
    if V.dependent:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [source], tl.int32, False, 1)


@triton.jit
def _floats(source: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(source, wanted, other=0.0).to(tl.float32)


@triton.jit
def add_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    added_columns: tl.tensor,
    V: tl.constexpr,
) -> None:
    """`added_columns` is the width, or 0 if there is no residual."""
    _begin(V)
    column = tl.arange(0, V.block)
    inside, at = column < V.norm.width, tl.program_id(0).to(tl.int64) * V.norm.width + column
    gains = _floats(weight + column, inside) + V.norm.offset
    _wait(V)
    sums = (_floats(x + at, inside) + _floats(residual + at, column < added_columns)).to(x.dtype.element_ty)
    tl.store(total + at, sums, column < added_columns)
    values = sums.to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / V.norm.width + V.norm.epsilon) * gains, inside)


@triton.jit
def _with_partners(heads: tl.tensor, wanted: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """From a column of addresses: each channel, and the one that it rotates with."""
    channel, turned = tl.arange(0, V.channels)[None, :], V.heads.turned
    partner = tl.where(channel < turned, channel + turned, channel - turned)
    return _floats(heads + channel, wanted), _floats(heads + partner, wanted)


@triton.jit
def _rotated(pair: tl.tuple, gain_pair: tl.tuple, cos: tl.tensor, sin: tl.tensor, V: tl.constexpr) -> tl.tensor:
    channel, turned = tl.arange(0, V.channels)[None, :], V.heads.turned
    x, partners = pair
    if V.normalises:
        gains, partner_gains = gain_pair
        factor = tl.rsqrt(tl.sum(x * x, 1)[:, None] / V.heads.size + V.heads.norm.epsilon)
        x, partners = (
            x * factor * (gains + V.heads.norm.offset),
            partners * factor * (partner_gains + V.heads.norm.offset),
        )
    return tl.where(channel < 2 * turned, x * cos + tl.where(channel < turned, -partners, partners) * sin, x)


@triton.jit
def _fetch(
    keys: tl.tensor, values: tl.tensor, mask: tl.tensor, first: tl.tensor, end: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    slot, channel = first + tl.arange(0, V.tokens), tl.arange(0, V.channels)[None, :]
    at, wanted = (
        tl.arange(0, V.tokens)[:, None] * V.heads.size + channel,
        (slot < end)[:, None] & (channel < V.heads.size),
    )
    keys, values = keys + first * V.heads.size, values + first * V.heads.size
    seen = tl.load(mask + slot, slot < end, other=0)
    return tl.load(keys + at, wanted, other=0.0), tl.load(values + at, wanted, other=0.0), seen


@triton.jit
def attention_kernel(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_stride: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    mask: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    sinks: tl.tensor,
    capacity: tl.tensor,
    key_heads: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Splits take the old tokens in turns. The first split also stores the new token, and starts its sums from it."""
    _begin(V)
    task, split, size, group = tl.program_id(0).to(tl.int64), tl.program_id(1), V.heads.size, V.heads.group
    sequence, head = task // key_heads, task % key_heads
    keys, values = keys + task * capacity * size, values + task * capacity * size
    mask += sequence * (start + capacity) + start
    end = tl.load(length).to(tl.int32) - start
    first, stride = tl.maximum(end + 1 - window, 0) + split * V.tokens, splits * V.tokens
    old_keys, old_values, seen = _fetch(keys, values, mask, first, end, V)
    sees_itself = (tl.load(mask + end) != 0) & (split == 0)
    row, channel = tl.arange(0, V.rows)[:, None], tl.arange(0, V.channels)[None, :]
    if V.heads.has_sinks:
        member = tl.arange(0, V.rows)
        sink = tl.load(sinks + head * group + member, member < tl.where(split == 0, group, 0), other=-INFINITY)
    # Every row loads what all share, so that the loads have one layout, and none waits for an exchange of another.
    wanted, everyone = (row < group) & (channel < size), row * 0
    query_gains = _with_partners(query_norm + everyone, wanted, V) if V.normalises else ()
    key_gains = _with_partners(key_norm + everyone, wanted, V) if V.normalises else ()
    line = sequence * angle_stride + tl.minimum(tl.arange(0, 16) * SECTOR, V.heads.turned - 1)
    _prefetch(cos + line, V)
    _prefetch(sin + line, V)
    _wait(V)

    qkv += sequence * key_heads * (group + 2) * size
    key_at, angle = qkv + (key_heads * group + head + everyone) * size, sequence * angle_stride + everyone
    query_pair, key_pair = (
        _with_partners(qkv + (head * group + row) * size, wanted, V),
        _with_partners(key_at, wanted, V),
    )
    angle += channel % V.heads.turned
    cosines, sines = _floats(cos + angle, wanted), _floats(sin + angle, wanted)
    value = _floats(key_at + key_heads * size + channel, wanted)
    queries = _rotated(query_pair, query_gains, cosines, sines, V).to(keys.dtype.element_ty)
    key = _rotated(key_pair, key_gains, cosines, sines, V).to(keys.dtype.element_ty)
    if split == 0:
        tl.store(keys + (end + everyone) * size + channel, key, wanted & (row == 0))
        tl.store(values + (end + everyone) * size + channel, value, wanted & (row == 0))

    # A plain product would fuse with the sum's first step, and lanes would then store scores that differ by a rounding.
    own_score = tl.sum(tl.fma(queries.to(tl.float32), key.to(tl.float32), 0.0), 1) * (V.heads.scale * LOG2_E)
    peak = tl.where(sees_itself, own_score, LOWEST)
    total = tl.where(sees_itself, tl.full([V.rows], 1, tl.float32), 0.0)
    if V.heads.has_sinks:
        sink_score = sink.to(tl.float32) * LOG2_E
        higher = tl.maximum(peak, sink_score)
        peak, total = higher, total * tl.exp2(peak - higher)
    sums = total[:, None] * value
    if V.heads.has_sinks:
        total += tl.exp2(sink_score - peak)
    while first < end:
        first += stride
        following = _fetch(keys, values, mask, first, end, V)
        scores = tl.dot(queries, tl.trans(old_keys), input_precision="ieee") * (V.heads.scale * LOG2_E)
        scores = tl.where(seen[None, :] != 0, scores, -INFINITY)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        sums = tl.dot(shares.to(old_values.dtype), old_values, sums * fade[:, None], input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(shares, 1)
        old_keys, old_values, seen = following

    query_head = task * group + row
    if splits == 1:
        tl.store(out + query_head * size + channel, sums / (total[:, None] + LEAST), wanted)
    else:
        part, copies = parts + (query_head * splits + split) * V.part_floats, tl.arange(0, SECTOR)[None, :]
        tl.store(part + channel, sums, wanted)
        tl.store(part + size + copies, tl.where(copies == 0, peak[:, None], total[:, None]), row < group)


@triton.jit
def merge_kernel(parts: tl.tensor, out: tl.tensor, splits: tl.tensor, V: tl.constexpr) -> None:
    """A thread keeps its own channels, so nothing is exchanged, and a round's loads are all in flight at once."""
    _begin(V)
    head, size, channel = tl.program_id(0).to(tl.int64), V.heads.size, tl.arange(0, V.channels)
    part, inside = parts + head * splits * V.part_floats, channel < size
    peak, total = tl.full([], LOWEST, tl.float32), tl.full([], 0, tl.float32)
    sums = tl.full([V.channels], 0, tl.float32)
    _wait(V)
    while splits > 0:
        loaded: tl.tuple = ()
        for index in tl.static_range(MERGED):
            at, wanted = part + index * V.part_floats, index < splits
            own_peak = tl.load(at + size, wanted, other=LOWEST)
            own_sums = _floats(at + channel, channel < tl.where(wanted, size, 0))
            loaded += ((own_peak, _floats(at + size + 1, wanted), own_sums),)
        part, splits, higher = part + MERGED * V.part_floats, splits - MERGED, peak
        for index in tl.static_range(MERGED):
            higher = tl.maximum(higher, loaded[index][0])
        fade = tl.exp2(peak - higher)
        peak, total, sums = higher, total * fade, sums * fade
        for index in tl.static_range(MERGED):
            fade = tl.exp2(loaded[index][0] - peak)
            total, sums = total + fade * loaded[index][1], sums + fade * loaded[index][2]
    tl.store(out + head * size + channel, sums / (total + LEAST), inside)


@triton.jit
def silu_gate_kernel(x: tl.tensor, out: tl.tensor, V: tl.constexpr) -> None:
    """A row of x is the gate's outputs, and then as many of the up projection."""
    _begin(V)
    row, column = tl.program_id(0).to(tl.int64) * V.silu.width, tl.program_id(1) * GATE_BLOCK + tl.arange(0, GATE_BLOCK)
    inside = column < V.silu.width
    _wait(V)
    gate, up = _floats(x + 2 * row + column, inside), _floats(x + 2 * row + V.silu.width + column, inside)
    tl.store(out + row + column, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def route_kernel(logits: tl.tensor, ids: tl.tensor, weights: tl.tensor, V: tl.constexpr) -> None:
    """A token's likeliest experts, and their shares of the softmax."""
    _begin(V)
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, V.block)
    _wait(V)
    scores = tl.load(logits + token * V.routing.experts + expert, expert < V.routing.experts, other=-INFINITY).to(
        tl.float32
    )
    shares = tl.exp(scores - tl.max(scores))
    # Shares order as their bits do. So do NaNs, which must still leave every id written.
    left = tl.where(expert < V.routing.experts, shares.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    rank = tl.full([V.block], -1, tl.int32)
    for place in range(V.routing.top_k):
        best = expert == tl.min(tl.where(left == tl.max(left), expert, V.block))
        rank, left = tl.where(best, place, rank), tl.where(best, -1, left)
    chosen = rank >= 0
    total = tl.sum(tl.where(chosen, shares, 0.0) if V.routing.normalises else shares)
    tl.store(ids + token * V.routing.top_k + rank, expert, chosen)
    tl.store(weights + token * V.routing.top_k + rank, shares / total, chosen)
