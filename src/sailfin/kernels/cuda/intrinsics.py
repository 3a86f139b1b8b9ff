"""Small pieces that the Gluon kernels share, and the names that differ between Triton releases."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .codec import Codec
from .variant import Matmul

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def execute(PTX: gl.constexpr, INPUTS: gl.constexpr, operands: gl.tuple) -> None:
    """Run PTX for its effect, once per element. Its operands are $1 onwards."""
    gl.inline_asm_elementwise(PTX, "=r" + INPUTS, operands, dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def evaluate(
    PTX: gl.constexpr, COUNT: gl.constexpr, INPUTS: gl.constexpr, operands: gl.tuple, TYPE: gl.constexpr = gl.int32
) -> gl.tuple:
    """Run PTX for 32-bit results, which are its first operands."""
    OUTPUTS: gl.constexpr = repeat("=&r,", COUNT - 1) + "=&r"
    return gl.inline_asm_elementwise(PTX, OUTPUTS + INPUTS, operands, dtype=repeat(TYPE, COUNT), is_pure=False, pack=1)


@gluon.jit
def admit_next() -> None:
    """Lets the next kernel start now, unless this one is so small that waiting calls would pile up and slow it."""
    blocks = gl.num_programs(0) * gl.num_programs(1) * gl.num_programs(2)
    if blocks > evaluate("mov.u32 $0, %nsmid;", 1, "", ())[0] >> 1:
        gdc_launch_dependents()


@gluon.jit
def await_previous() -> None:
    gdc_wait()
    gdc_launch_dependents()


@gluon.jit
def exit_if(condition: gl.tensor) -> None:
    execute("{ .reg .pred p; setp.ne.s32 p, $1, 0; @p exit; }", ",r", (condition.to(gl.int32),))


@gluon.jit
def shuffle(value: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """Another lane's 32-bit value."""
    return evaluate("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", 1, ",r,r", (value, gl.to_tensor(lane)), value.dtype)[0]


@gluon.constexpr_function
def codec_of(variant: Matmul, run: int) -> Codec:
    return variant.codecs[run]


@gluon.constexpr_function
def repeat(item: Any, count: int) -> Any:
    return item * count if isinstance(item, str) else (item,) * count


@gluon.jit
def spare_shared(BYTES: gl.constexpr) -> gl.tensor:
    """The address of the last BYTES of shared memory. The launch adds them past what Gluon allocates."""
    PTX: gl.constexpr = "{ .reg .b32 n; mov.u32 $0, global_smem; mov.u32 n, %dynamic_smem_size; add.u32 $0, $0, n; }"
    return gl.inline_asm_elementwise(PTX, "=r", (), dtype=gl.int32, is_pure=True, pack=1) - BYTES


@gluon.constexpr_function
def await_phase_ptx(address: str, phase: str) -> str:
    attempt = f"mbarrier.try_wait.parity.shared::cta.b64 p, [{address}], {phase};"
    return f"{{ .reg .pred p; again: {attempt} @!p bra again; }}"


@gluon.jit
def await_phase(address: gl.tensor, phase: gl.tensor) -> None:
    execute(await_phase_ptx("$1", "$2"), ",r,r", (address, phase))


@gluon.constexpr_function
def axis_layout(layout: gl.constexpr, axis: int) -> gl.constexpr:
    for other in reversed(range(layout.rank)):
        if other != axis:
            layout = gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def along(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """arange(SIZE) along one axis of a layout, with size 1 on the others."""
    index = gl.arange(0, SIZE, layout=axis_layout(LAYOUT, AXIS))
    for other in gl.static_range(gl.constexpr(LAYOUT.rank)):
        if other != AXIS:
            index = gl.expand_dims(index, other)
    return index


@gluon.jit
def stack(tensors: gl.tuple) -> gl.tensor:
    """2^n tensors -> one with n more axes of size 2, the lowest bit of their index first. No data moves."""
    if len(tensors) == 1:
        return tensors[0]
    else:
        return gl.join(stack(tensors[: len(tensors) // 2]), stack(tensors[len(tensors) // 2 :]))
