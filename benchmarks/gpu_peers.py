"""Each contender of the GPU benchmark, as a function from a weight to copies of a layer.

A peer returns no layers for a weight that it does not take, or when it is not installed.
"""

import functools
import importlib.util
import json
from collections.abc import Callable

import torch

import sailfin
from sailfin import bits
from sailfin.scalars import INTEGERS

Layer = Callable[[torch.Tensor], torch.Tensor]
Contender = Callable[[sailfin.QuantizedWeight, torch.dtype], list[Layer]]

ROTATED_BYTES = 200_000_000  # four times the L2 cache, so that no call finds its weights there
SYMMETRIC_INT4 = 4 << 8 | 8 << 17 | 1 << 50  # Marlin's and Machete's id for the type


def _rotated(run: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> list[Layer]:
    count = max(4, bits.ceil_div(ROTATED_BYTES, sum(tensor.nbytes for tensor in tensors)))
    return [functools.partial(run, *(tensor.clone() for tensor in tensors)) for _ in range(count)]


def _is_plain_int4(weight: sailfin.QuantizedWeight, dtype: torch.dtype) -> bool:
    plain = weight.zeros is None and weight.order is None and dtype == torch.float16
    return plain and [(run.scalar, run.group_size) for run in weight.runs] == [(INTEGERS[4], 128)]


def ours(weight: sailfin.QuantizedWeight, dtype: torch.dtype, **options: object) -> list[Layer]:
    return [sailfin.Linear(weight, **options) for _ in range(max(4, bits.ceil_div(ROTATED_BYTES, weight.nbytes)))]


def cublas(weight: sailfin.QuantizedWeight, dtype: torch.dtype) -> list[Layer]:
    return _rotated(lambda dense, x: torch.nn.functional.linear(x, dense), weight.dequantize(dtype))


def marlin(weight: sailfin.QuantizedWeight, dtype: torch.dtype) -> list[Layer]:
    ops, (n, k) = torch.ops.gptqmodel_marlin_fp16, weight.shape
    if not (hasattr(ops, "gptq_marlin_gemm_fp16") and _is_plain_int4(weight, dtype)):
        return []
    stored = weight.to_tensors("marlin", dtype=dtype)
    nothing, locks = (torch.zeros(size, dtype=torch.int32, device="cuda") for size in (0, 1024))

    def run(words: torch.Tensor, scales: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        operands = x, None, words, None, scales, None, None, nothing, nothing, locks
        return ops.gptq_marlin_gemm_fp16(*operands, SYMMETRIC_INT4, len(x), n, k, use_fp32_reduce=True)

    return _rotated(run, stored["qweight"], stored["scales"])


def machete(weight: sailfin.QuantizedWeight, dtype: torch.dtype) -> list[Layer]:
    ops = torch.ops.gptqmodel_machete
    if not (hasattr(ops, "machete_mm") and _is_plain_int4(weight, dtype)):
        return []
    words = ops.machete_prepack_B(weight.runs[0].codes.contiguous().t(), dtype, SYMMETRIC_INT4, dtype)

    def run(words: torch.Tensor, scales: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return ops.machete_mm(x, words, SYMMETRIC_INT4, None, scales, None, 128, None, None, None)

    return _rotated(run, words.contiguous(), weight.scales.t().contiguous())


def _for_humming(weight: sailfin.QuantizedWeight) -> tuple[dict, dict[str, torch.Tensor]]:
    run, zeros = weight.runs[0], weight.zeros
    config: dict = {
        "dtype": f"float{run.scalar.bits}{run.scalar.name}" if run.scalar.is_float else f"u{run.scalar.name}"
    }
    tensors = {"weight": run.codes.contiguous(), "weight_scale": weight.scales.contiguous()}
    if len(run.group_sizes) > 1:
        config["group_size"] = run.group_size
    if weight.block_rows > 1:
        config["group_size_n"] = weight.block_rows
    if weight.scales.element_size() == 1:
        config["scale_dtype"] = "float8e4m3" if weight.scales.dtype == torch.float8_e4m3fn else "float8e8m0"
    if weight.outer_scale is not None:
        config["scale_2_type"] = "tensor"
        tensors["weight_scale_2"] = weight.apply_outer_scale(torch.ones(1, 1, device=weight.device))[0]
    if zeros is not None:
        config |= {"has_zero_point": True, "is_fp_zero_point": zeros.is_floating_point()}
        tensors["zero_point"] = zeros if zeros.is_floating_point() else bits.pack(zeros.t(), run.scalar.bits).t()
    if weight.bias is not None:
        tensors["bias"] = weight.bias
    return config, tensors


def humming_layer(weight: sailfin.QuantizedWeight, dtype: torch.dtype, **options: object) -> torch.nn.Module:
    from humming.layer import HummingLayer

    config, tensors = _for_humming(weight)
    layer = HummingLayer(*weight.shape[-2:], config, torch_dtype=dtype, has_bias="bias" in tensors, **options).cuda()
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def humming(
    weight: sailfin.QuantizedWeight, dtype: torch.dtype, dependent_launch: bool = False, activations: str | None = None
) -> list[Layer]:
    if weight.order is not None or not importlib.util.find_spec("humming"):
        return []
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    inputs = activations and {"dtype": {"fp8": "float8e4m3", "int8": "int8"}[activations]}
    layer = humming_layer(weight, dtype, input_config=inputs)
    names = [name for name in ("weight", "weight_scale", "zero_point", "weight_scale_2") if hasattr(layer, name)]

    @functools.cache
    def tuning(tokens: int) -> str:
        chosen = get_heuristics_config(layer.humming_config, tokens)
        return json.dumps(chosen | {"use_pdl": True} if dependent_launch else chosen)

    def run(*operands: torch.Tensor) -> torch.Tensor:
        *stored, x = operands
        named = dict(zip(names, stored, strict=True))
        return humming_forward(layer.humming_config, x, **named, locks=layer.locks, tuning_config=tuning(len(x)))

    return _rotated(run, *(getattr(layer, name).data for name in names))


def exllama(weight: sailfin.QuantizedWeight, dtype: torch.dtype) -> list[Layer]:
    if weight.scale_maxima is None or dtype != torch.float16 or not importlib.util.find_spec("exllamav2"):
        return []
    from exllamav2.ext import exllamav2_ext, none_tensor

    (n, k), stored = weight.shape, weight.to_tensors("exl2")
    sizes = [size for run in weight.runs for size in run.group_sizes]
    group_map = [(group, left) for group, size in enumerate(sizes) for left in range(size, 0, -1)]
    shared = torch.tensor(group_map, dtype=torch.int16, device="cuda").flatten(), *(none_tensor,) * 4
    orders = weight.order.short(), stored["q_invperm"].short()
    maxima, scratch = stored["q_scale_max"] / 256, torch.empty(n * k, dtype=dtype, device="cuda")

    @functools.cache
    def handle(words: torch.Tensor, scales: torch.Tensor) -> int:
        return exllamav2_ext.make_q_matrix(words, *orders, scales, maxima, stored["q_groups"], *shared, scratch, k)

    @functools.cache
    def tune(tokens: int) -> None:
        """It times its first few hundred calls of each size to choose a block size."""
        x = torch.randn(tokens, k, dtype=dtype, device="cuda")
        for index in range(600):
            multiply(*layers[index % len(layers)].args, x)

    def multiply(words: torch.Tensor, scales: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(len(x), n)
        exllamav2_ext.gemm_half_q_half(x, handle(words, scales), y, False)
        return y

    def run(words: torch.Tensor, scales: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        tune(len(x))
        return multiply(words, scales, x)

    layers = _rotated(run, stored["q_weight"], stored["q_scale"])
    return layers


# A peer that is listed twice counts with its faster setting in each cell.
PEERS: list[tuple[str, Contender]] = [
    ("Marlin", marlin),
    ("Machete", machete),
    ("Humming", humming),
    ("Humming", functools.partial(humming, dependent_launch=True)),
    ("ExLlama", exllama),
    ("cuBLAS", cublas),
]
