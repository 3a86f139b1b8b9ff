"""The kernels around grouped products: one sorts (token, slot) pairs into rows by expert, and one adds them up again.

`routes` has an entry for each tile of rows, which one load reads: its expert, its first row, its end row and the number
of such entries, in 16 bits each. Later entries are zero.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def _fields(entry: tl.tensor) -> tl.tuple:
    low, high = entry.to(tl.int32), (entry >> 32).to(tl.int32)
    return low & 0xFFFF, low >> 16 & 0xFFFF, high & 0xFFFF, high >> 16


@triton.jit
def read_route(routes: tl.tensor, index: tl.tensor) -> tl.tuple:
    return _fields(tl.load(routes + index, volatile=True))


@triton.jit
def await_routing(V: tl.constexpr) -> None:
    """Only the first projection waits for the routing. It starts the later kernels afterwards, so they need not."""
    if V.dependent:
        if V.gate is not None:
            gdc_wait()
        gdc_launch_dependents()


@triton.jit
def take_route(routes: tl.tensor, index: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """A block's first read of the routes."""
    await_routing(V)
    expert, first, end, count = read_route(routes, index)
    if V.dependent and (end | index) == 0:
        gdc_wait()  # even with no rows at all, a kernel must end after the one before it
    return expert, first, end, count


@triton.jit
def experts_of(
    ids: tl.tensor, id_words: tl.tensor, pairs: tl.tensor, present: tl.tensor, E: tl.tensor, EARLY: tl.constexpr = False
) -> tl.tensor:
    """Ids have one or two words. E stands for no expert, and is last, so it may also pad.

    A kernel that has not waited for the one before it reads EARLY, past its own cache.
    """
    low = tl.load(ids + pairs * id_words, present, other=-1, volatile=EARLY)
    high = tl.load(ids + pairs * id_words + 1, present & (id_words == 2), other=0, volatile=EARLY)
    return tl.where((high == 0) & (low >= 0) & (low < E), low, E)


@triton.jit
def route_kernel(
    ids: tl.tensor,
    routes: tl.tensor,
    origins: tl.tensor,
    rows: tl.tensor,
    id_words: tl.tensor,
    P: tl.tensor,
    E: tl.tensor,
    top_k: tl.tensor,
    tile_rows: tl.tensor,
    entries: tl.tensor,
    V: tl.constexpr,
) -> None:
    """A block for each expert, and one for none. It writes each row's (token, expert), and each pair's row or -1."""
    BLOCK: tl.constexpr = V.block
    BINS: tl.constexpr = V.bins
    if V.dependent:
        gdc_launch_dependents()
        gdc_wait()
    own, bins, offsets = tl.program_id(0), tl.arange(0, BINS), tl.arange(0, BLOCK)
    counts = tl.zeros([BINS], tl.int32)
    for start in range(0, P, BLOCK):
        experts = experts_of(ids, id_words, start + offsets, start + offsets < P, E)
        counts += tl.histogram(experts, BINS, experts < E)
    # One sum for four: the earlier experts' rows, their tiles, this one's rows, and all tiles.
    tiles, sizes = tl.cdiv(counts, tile_rows).to(tl.int64), counts.to(tl.int64)
    total = tl.sum(tl.where(bins < own, sizes | tiles << 16, tl.where(bins == own, sizes << 32, 0)) | tiles << 48, 0)
    row, first_tile, count, all_tiles = _fields(total)

    real = own < E
    own_tiles = tl.where(real, tl.cdiv(count, tile_rows), entries - first_tile)
    for start in range(0, own_tiles, BLOCK):
        tile = start + offsets
        entry = own | (row + tile * tile_rows).to(tl.int64) << 16 | (row + count | all_tiles << 16).to(tl.int64) << 32
        tl.store(routes + first_tile + tile, tl.where(real, entry, 0), tile < own_tiles)
    for start in range(0, tl.where(real & (count == 0), 0, P), BLOCK):
        pairs = start + offsets
        hits = (experts_of(ids, id_words, pairs, pairs < P, E) == own) & (pairs < P)
        places = row + tl.cumsum(hits.to(tl.int32), 0) - 1
        tl.store(origins + 2 * places, pairs // top_k, hits)
        tl.store(origins + 2 * places + 1, own * real, hits)
        tl.store(rows + pairs, tl.where(real, places, -1), hits)
        row += tl.sum(hits.to(tl.int32), 0)


@triton.jit
def combine_kernel(
    y: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    id_words: tl.tensor,
    E: tl.tensor,
    top_k: tl.tensor,
    H: tl.tensor,
    V: tl.constexpr,
) -> None:
    """With `id_words`, the pairs were not sorted, and `rows` are the ids."""
    BLOCK: tl.constexpr = V.block
    SLOTS: tl.constexpr = V.slots
    if V.dependent:
        gdc_launch_dependents()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, top_k, SLOTS):
        shares: tl.tuple = ()
        for offset in tl.static_range(SLOTS):  # unrolled, so that the loads overlap
            pair, present = token * top_k + start + offset, start + offset < top_k
            row = tl.load(rows + pair, present & (id_words == 0), other=-1, volatile=True)
            row = tl.where(experts_of(rows, id_words, pair, present & (id_words > 0), E, True) < E, pair, row)
            shares += ((row, tl.load(weights + pair, present, other=0.0, volatile=True).to(tl.float32)),)
        if V.dependent:
            gdc_wait()
        for offset in tl.static_range(SLOTS):
            row, weight = shares[offset]
            values = tl.load(y + row * H + columns, (columns < H) & (row >= 0), other=0.0)
            total += tl.where(row >= 0, weight, 0.0) * values.to(tl.float32)
    tl.store(out + token * H + columns, total.to(out.dtype.element_ty), columns < H)
