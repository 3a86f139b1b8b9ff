"""Every code of every type, exactly: through an interpreter of the decoder's PTX, and on a GPU."""

import re

import numpy as np
import pytest
import torch

import sailfin
from sailfin.kernels.cuda import GRANULARITY, pack
from sailfin.kernels.cuda.decoder import BFLOAT16, FLOAT16, Decoder, shortfall
from sailfin.kernels.eight_bit import weight_gain
from sailfin.kernels.segments import segment
from sailfin.scalars import SCALARS
from tests.weights import make_run

CASES = [
    *((name, 32, None) for name in SCALARS),
    *((name, 64, "int") for name, scalar in SCALARS.items() if not scalar.is_float),
    ("int4", 16, "float"),
    ("int8", -1, "int"),
    ("e4m3", -1, None),
    ("e2m1", 16, None),
]


def every_code(name, group, zeros, device="cpu"):
    """Each code meets each place in a lane's words. Scales are powers of two, so no product rounds."""
    scalar = SCALARS[name]
    n, levels = max(32, 2 << scalar.bits), 1 << scalar.bits
    codes = (torch.arange(n)[:, None] // 2 + torch.randint(levels, (2, 128)).repeat(n // 2, 1)) % levels
    if scalar.has_nan:
        codes[codes & 127 == 127] = 0
    run = make_run(name, codes, group)
    shape = n, len(run.group_sizes)
    points = torch.randint(levels, shape)
    points = {None: None, "int": points.to(torch.uint8), "float": points / 2}[zeros]
    return sailfin.QuantizedWeight((run,), 2.0 ** torch.randint(-3, 3, shape), points).to(device)


def _floats(word, kind):
    if kind == "f32":
        return word.view(np.float32)
    halves = torch.from_numpy(word.copy()).view(torch.bfloat16 if kind == "bf16x2" else torch.float16)
    return halves.double().numpy()


def _word(values, kind):
    dtype = {"f32": torch.float32, "f16x2": torch.float16, "bf16x2": torch.bfloat16}[kind]
    return torch.from_numpy(values.copy()).to(dtype).view(torch.uint32).numpy()


def _evaluate(name, a, b=None, c=None, table=None):
    operation, kind = name.split(".")[0], name.split(".")[-1]
    if operation == "lop3":
        terms = [
            (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table[0] >> i & 1
        ]
        return np.bitwise_or.reduce(terms)
    if operation == "prmt":
        octets = np.stack([a, b], 1).view(np.uint8)
        return np.ascontiguousarray(octets[:, [c[0] >> 4 * i & 7 for i in range(4)]]).view(np.uint32)[:, 0]
    if name == "cvt.rn.satfinite.e4m3x2.f16x2":
        return (
            torch.from_numpy(_floats(a, "f16x2")).to(torch.float8_e4m3fn).view(torch.uint16).numpy().astype(np.uint32)
        )
    if name == "cvt.f32.f16":
        return _word(_floats(a, "f16x2")[::2], "f32")
    if operation == "cvt":
        return _word(np.stack([_floats(b, "f32"), _floats(a, "f32")], 1).flatten(), name.split(".")[2])
    if kind in ("b32", "u32"):
        return {"mov": lambda: a, "and": lambda: a & b, "shl": lambda: a << b, "shr": lambda: a >> b}[operation]()
    a, b, c = (None if word is None else _floats(word, kind) for word in (a, b, c))
    return _word(
        {"add": lambda: a + b, "sub": lambda: a - b, "mul": lambda: a * b, "fma": lambda: a * b + c}[operation](), kind
    )


def interpret(text, registers):
    """Runs straight-line PTX on arrays of uint32."""
    size = len(next(iter(registers.values())))
    for name, arguments in re.findall(r"(?<![\w.])([a-z][\w.]+) ([^;<]+);", text):
        operands = re.findall(r"[\w$]+", arguments)
        if arguments.startswith("{"):
            registers[operands[0]], registers[operands[1]] = (
                registers[operands[2]] & 0xFFFF,
                registers[operands[2]] >> 16,
            )
            continue
        values = [registers[o] if o in registers else np.full(size, int(o, 16), np.uint32) for o in operands[1:]]
        registers[operands[0]] = values[0] | values[1] << 16 if "{" in arguments else _evaluate(name, *values)
    return registers


def lanes_of(weight):
    """The regular form, its codec, and each word of all lanes."""
    segmented, _ = segment(weight, GRANULARITY)
    layout, buffer = pack(segmented)
    (codec,), (place,), tiles = layout.codecs, layout.places, weight.shape[0] // 16
    codes = buffer[place.codes_at :][: tiles * codec.step_bytes].view(torch.int32).view(tiles, -1)
    table = buffer[place.table_at :][: tiles * codec.row_bytes].view(torch.int32).view(tiles, 8, codec.table_words)
    vectors = [vector.view(tiles, 32, -1) for vector in codes.split(128, 1)]
    lanes = torch.cat([*vectors, table.repeat_interleave(4, 1)], 2).flatten(0, 1).t().contiguous().view(torch.uint32)
    return segmented, codec, {f"w{index}": word.numpy() for index, word in enumerate(lanes)}


@pytest.mark.parametrize("activations", ["fp8", "int8"])
@pytest.mark.parametrize(
    ("name", "group", "zeros"), [*CASES, ("int8", -1, None), ("int4", -1, None), ("e2m1", -1, None)]
)
def test_the_ptx_rounds_weights_to_8_bits(name, group, zeros, activations):
    weight = every_code(name, group, zeros)
    segmented, codec, words = lanes_of(weight)
    decoder = Decoder(codec, FLOAT16, list(words))
    outputs = [decoder.four_bytes(4 * j + h, activations) for j in range(8) for h in range(2)]
    registers = interpret(decoder.text(outputs), words)
    octets = torch.from_numpy(np.stack([registers[f"${index}"] for index in range(16)], 1))
    values = octets.view(torch.int8 if activations == "int8" else torch.float8_e4m3fn).float()
    decoded = values.view(-1, 8, 4, 8, 2, 2, 2).permute(0, 1, 4, 3, 5, 2, 6).reshape(-1, 128)  # tile, g, t, j, h, u, e
    gain = weight_gain(activations, codec.scalar, codec.scaled, zeros is not None)
    exact = weight.dequantize() / segmented.factors[:, None] * gain
    assert ((decoded - exact).abs() <= (0.6 if activations == "int8" else exact.abs() / 16 + 2**-10)).all()


@pytest.mark.parametrize("activation", [FLOAT16, BFLOAT16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize(("name", "group", "zeros"), CASES)
def test_the_ptx_decodes_the_packed_bytes(name, group, zeros, activation):
    weight = every_code(name, group, zeros)
    segmented, codec, words = lanes_of(weight)
    decoder = Decoder(codec, activation, list(words))
    registers = interpret(decoder.text([decoder.weight(pair, codec.scaled) for pair in range(32)]), words)
    pairs = torch.from_numpy(np.stack([registers[f"${pair}"] for pair in range(32)], 1)).view(activation.dtype)
    decoded = pairs.view(-1, 8, 4, 16, 2, 2).permute(0, 1, 4, 3, 2, 5).reshape(-1, 128)  # tile, g, t, (j, u), h, e
    factors = segmented.factors[:, None] * 2.0 ** shortfall(codec, activation)
    assert torch.equal(decoded.float() * factors, weight.dequantize())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize(("name", "group", "zeros"), CASES)
def test_the_kernels_decode_every_code(gpu_path, name, group, zeros, dtype):
    weight = every_code(name, group, zeros, "cuda")
    layer, identity = sailfin.Linear(weight), torch.eye(128, dtype=dtype, device="cuda")
    # Many tokens scale the weights, and a few scale the sums.
    y = torch.cat([layer(rows) for rows in identity.split(4)]) if gpu_path == "mma" else layer(identity.repeat(256, 1))
    assert torch.equal(y[-128:].t().float(), weight.dequantize())
