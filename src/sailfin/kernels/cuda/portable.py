"""A plain Triton kernel on the same packed weights: for any GPU, and for scales too far apart for float16."""

import triton
import triton.language as tl

from .codec import BYTE_SHIFT, Codec
from .gating import gated
from .routing import take_route
from .variant import Matmul

_BYTE_SHIFT = tl.constexpr(BYTE_SHIFT)


@triton.constexpr_function
def _codec_of(variant: Matmul, run: int) -> Codec:
    return variant.codecs[run]


@triton.jit
def _word(step_codes: tl.tensor, lane: tl.tensor, index: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    vector_words = tl.minimum(4, CODEC.code_words - index // 4 * 4)
    return tl.load(step_codes + index // 4 * 128 + lane * vector_words + index % 4)


@triton.jit
def _codes(step_codes: tl.tensor, lane: tl.tensor, pair: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """Both codes of each pair, along a new last axis."""
    BITS: tl.constexpr = CODEC.scalar.bits
    index, offset = pair * BITS // 16, pair * BITS % 16
    word = _word(step_codes, lane, index, CODEC)
    low, high = word & 0xFFFF, word >> 16 & 0xFFFF
    if 16 % BITS != 0:
        word = _word(step_codes, lane, tl.minimum(index + 1, CODEC.code_words - 1), CODEC)
        low, high = low | word << 16, high | word >> 16 << 16
    return tl.join(low >> offset, high >> offset) & (1 << BITS) - 1


@triton.jit
def _float_values(codes: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    SCALAR: tl.constexpr = CODEC.scalar
    magnitudes = (codes & (1 << SCALAR.bits - 1) - 1) << 10 - SCALAR.mantissa_bits
    halves = (codes >> SCALAR.bits - 1 << 15 | magnitudes).to(tl.int16).to(tl.float16, bitcast=True)
    return halves.to(tl.float32) * (1 << 15 - SCALAR.exponent_bias)


@triton.jit
def _entries(row: tl.tensor, index: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    if CODEC.entry_bytes == 1:
        return (tl.load(row + index).to(tl.int16) << _BYTE_SHIFT).to(tl.float16, bitcast=True).to(tl.float32)
    elif CODEC.entry_bytes == 2:
        return tl.load(row.to(tl.pointer_type(tl.float16)) + index).to(tl.float32)
    else:
        return tl.load(row.to(tl.pointer_type(tl.float32)) + index)


@triton.jit
def _weights(packed: tl.tensor, run: tl.tuple, n: tl.tensor, step: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """float32 [outputs, 128]: one step of outputs n."""
    codes_at, table_at, steps = run
    OUTPUTS: tl.constexpr = n.shape[0]
    n = n[:, None]
    tile, g, h = (n // 16).to(tl.int64), n % 16 // 2, n % 2
    step_codes = (packed + codes_at + (tile * steps + step) * CODEC.step_bytes).to(tl.pointer_type(tl.int32))
    k_pair = tl.arange(0, 64)[None, :]
    codes = _codes(step_codes, 4 * g + k_pair % 4, k_pair // 4 * 2 + h, CODEC)
    codes = codes.reshape(OUTPUTS, CODEC.groups_per_row, 128 // CODEC.groups_per_row)
    values = _float_values(codes, CODEC) if CODEC.scalar.is_float else codes.to(tl.float32)

    if CODEC.steps_per_row == 0:
        row = packed + table_at + tile * CODEC.row_bytes
    else:
        rows = tl.cdiv(steps, CODEC.steps_per_row)
        row = packed + table_at + (tile * rows + step // CODEC.steps_per_row) * CODEC.row_bytes
    entry = (g * CODEC.groups_per_row + tl.arange(0, CODEC.groups_per_row)[None, :]) * CODEC.fields * 2 + h
    if CODEC.zeros == "none":
        values -= CODEC.scalar.default_zero
    else:
        values -= _entries(row, entry + 2 * (CODEC.fields - 1), CODEC)[:, :, None]
    if CODEC.scaled:
        values *= _entries(row, entry, CODEC)[:, :, None]
    return values.reshape(OUTPUTS, 128)


@triton.jit
def triton_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    y: tl.tensor,
    row_scales: tl.tensor,
    packed: tl.tensor,
    routes: tl.tensor,
    origins: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    bias_at: tl.tensor,
    runs: tl.tuple,
    expert_bytes: tl.tensor,
    V: tl.constexpr,
) -> None:
    TILE: tl.constexpr = V.tile
    TOKENS: tl.constexpr = TILE.tokens
    OUTPUTS: tl.constexpr = TILE.outputs
    token_tiles = tl.num_programs(0) // tl.cdiv(N, OUTPUTS)
    if V.grouped:
        expert, first_token, M, _ = take_route(routes, tl.program_id(0) % token_tiles, V)
        packed += expert * expert_bytes
        if M == 0:
            return
    else:
        first_token = tl.program_id(0) % token_tiles * TOKENS
    m = (first_token + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    n = tl.program_id(0) // token_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = tl.zeros([OUTPUTS, TOKENS], tl.float32)
    start = 0
    for run in tl.static_range(len(runs)):
        for step in range(runs[run][2]):
            w = _weights(packed, runs[run], tl.minimum(n, N - 1), step, _codec_of(V, run))
            k = start + step * 128 + tl.arange(0, 128)[:, None]
            inputs = tl.load(x + m * x_stride + k, (m < M) & (k < K), other=0.0)
            if V.wide:
                sums = tl.dot(w, inputs.to(tl.float32), sums, input_precision="ieee")
            else:
                sums = tl.dot(w.to(inputs.dtype), inputs, sums)
        start += runs[run][2] * 128

    n = n[:, None]
    factors = tl.load(packed.to(tl.pointer_type(tl.float32)) + n, n < N)
    if V.scales_rows:
        factors = factors * tl.load(row_scales + m, m < M)
    sums *= factors
    sums += tl.load((packed + bias_at).to(tl.pointer_type(tl.float32)) + n, (n < N) & (bias_at != 0), other=0.0)
    if V.gate is not None:
        even, odd = tl.split(sums.reshape(OUTPUTS // 2, 2, TOKENS).permute(0, 2, 1))
        sums, N = gated(even, odd, V), N // 2
        n = tl.program_id(0) // token_tiles * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)[:, None]
    tl.store(y + m * N + n, sums.to(y.dtype.element_ty), (m < M) & (n < N))
