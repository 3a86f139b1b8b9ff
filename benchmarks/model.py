"""A Llama-shaped model through `sailfin.optimize` and `generate`, with Sailfin's layers, its peers' and dense ones."""

import argparse
import functools
import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import sailfin
from sailfin.kernels.glue import Silu, glue_for

from . import gpu_peers, report
from .synthetic import SHAPES, llama_config, write_gptq

LAYERS = ("Sailfin", "Marlin", "Humming", "bfloat16")
BATCH, LONG_PROMPT, REPEATS = 16, 2048, 3
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 50, "top_p": 0.9}
HEADER = (
    "layers",
    "tokens/s",
    "sampling",
    f"at batch {BATCH}",
    "first token, ms",
    f"after {LONG_PROMPT}, ms",
    "peak GB",
)
BETTER = max, max, max, min, min, min


class TokenClock:
    """A streamer for `generate`, which hands it the prompt and then each token, once that is on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class PeerLayer(torch.nn.Module):
    """A peer's kernel on a copy of its packed weight. It has no gate of its own, so ours follows it."""

    def __init__(self, original: Any, gated: bool) -> None:
        super().__init__()
        self.run = functools.partial(original.func, *(tensor.clone() for tensor in original.args))
        self.gated = gated

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.run(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        return glue_for(y.device).silu_gate(Silu(y.dtype, y.shape[-1] // 2), y) if self.gated else y


@contextmanager
def peer_layers(model: Any, contender: gpu_peers.Contender) -> Iterator[bool]:
    """Runs the optimized model's four products in each block on a peer, if it is installed. The blocks are alike."""

    def products(block: Any) -> list[Any]:
        return [block.self_attn.q_proj.joined, block.self_attn.o_proj, block.mlp.up_proj.joined, block.mlp.down_proj]

    packed = [contender(layer.export(), model.dtype)[:1] for layer in products(model.model.layers[0])]
    for layer, run in zip(products(model.model.layers[0]), itertools.chain(*packed), strict=False):
        for tokens in (1, BATCH):  # A peer's one-time work must not count against graphing it.
            run(torch.zeros(tokens, layer.in_features, dtype=model.dtype, device=model.device))
    model.generate.verdicts.clear()
    ours = {block: products(block) for block in model.model.layers if all(packed)}
    for block, (qkv, _, gate_up, _) in ours.items():
        peers = [PeerLayer(original, gated=index == 2).eval() for index, (original,) in enumerate(packed)]
        qkv.forward, gate_up.forward = peers[0].forward, peers[2].forward
        block.self_attn.o_proj, block.mlp.down_proj = peers[1], peers[3]
    yield bool(ours)
    for block, (qkv, output, gate_up, down) in ours.items():
        del qkv.forward, gate_up.forward
        block.self_attn.o_proj, block.mlp.down_proj = output, down


@contextmanager
def timed(step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    print(f"{step:<28}{time.perf_counter() - start:7.2f} s", flush=True)


def generate(model: Any, batch: int, prompt_tokens: int, new_tokens: int, **choice: Any) -> list[float]:
    """When the call began, and when each token arrived."""
    prompt, clock = torch.randint(model.config.vocab_size, (batch, prompt_tokens), device=model.device), TokenClock()
    options = {"attention_mask": torch.ones_like(prompt), "eos_token_id": None, "pad_token_id": 0, "streamer": clock}
    start = time.perf_counter()
    with torch.inference_mode():
        model.generate(prompt, max_new_tokens=new_tokens, **options | choice)
    return [start, *clock.times[1:]]


def measure(model: Any, prompt_tokens: int, new_tokens: int) -> list[float]:
    """Medians of whole calls, after one that compiles. A speed counts all but the first token, and so the capture."""

    def medians(batch: int, prompt: int, new: int, **choice: Any) -> tuple[float, float]:
        generate(model, batch, prompt, min(new, 3), **choice)
        runs = [generate(model, batch, prompt, new, **choice) for _ in range(REPEATS)]
        speeds = [batch * (new - 1) / (times[-1] - times[1]) if new > 1 else 0 for times in runs]
        return statistics.median(speeds), statistics.median(1e3 * (times[1] - times[0]) for times in runs)

    on_gpu = model.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    speed, first = medians(1, prompt_tokens, new_tokens)
    peak = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else torch.nan
    sampling, batched = medians(1, prompt_tokens, new_tokens, **SAMPLING), medians(BATCH, prompt_tokens, new_tokens)
    if not all(model.generate.verdicts.values()):
        raise SystemExit("some steps ran without a CUDA graph, so the figures would not be comparable")
    return [speed, sampling[0], batched[0], first, medians(1, LONG_PROMPT, 1)[1], peak]


def last_logits(model: Any) -> torch.Tensor:
    """Of a graphed step, on given tokens."""
    prompt = torch.arange(16, device=model.device)[None]
    options = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None, "pad_token_id": 0}
    options |= {"attention_mask": torch.ones_like(prompt), "prefix_allowed_tokens_fn": lambda *_: [7]}
    return model.generate(prompt, max_new_tokens=4, **options).logits[-1]


def check(name: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    if not (error := (found - expected).norm() / expected.norm()) < 0.05:
        raise SystemExit(f"{name}: the logits are {error:.1%} away from those before optimizing")


def load_quantized(options: argparse.Namespace) -> tuple[Any, torch.Tensor]:
    """The optimized model, and logits from before."""
    from sailfin.integrations.transformers.optimize import compile_for_chat

    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        write_gptq(Path(folder), **SHAPES[options.shape])
        with timed("sailfin.load"):
            model = sailfin.load(folder, options.device)
    with timed("sailfin.optimize"):
        sailfin.optimize(model)
    with timed("compiling and first tokens"):
        compile_for_chat(model)
        generate(model, 1, options.prompt_tokens, 3)
    fast = vars(model).pop("generate")
    expected = last_logits(model)
    model.generate = fast
    return model, expected


def quantized_rows(options: argparse.Namespace) -> Iterator[tuple[str, list[float]]]:
    model, expected = load_quantized(options)
    sizes = options.prompt_tokens, options.new_tokens
    if "Sailfin" in options.layers:
        check("Sailfin", last_logits(model), expected)
        yield "Sailfin", measure(model, *sizes)
    for name, contender in gpu_peers.PEERS if model.device.type == "cuda" else ():
        if name in options.layers:
            with peer_layers(model, contender) as installed:
                if installed:
                    check(name, last_logits(model), expected)
                    yield name, [*measure(model, *sizes)[:-1], torch.nan]  # Our weights are in memory too.


def dense_rows(options: argparse.Namespace) -> Iterator[tuple[str, list[float]]]:
    from transformers import AutoConfig, AutoModelForCausalLM

    from sailfin.integrations.transformers.attention import avoid_cudnn_attention

    gc.collect()
    with torch.device(options.device):
        config = AutoConfig.for_model(**llama_config(**SHAPES[options.shape]))
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    avoid_cudnn_attention(model)
    yield "bfloat16", measure(sailfin.optimize(model), options.prompt_tokens, options.new_tokens)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=LAYERS)
    parser.add_argument("--library", nargs="+", default=[], help="gptqmodel's built Marlin library")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--scratch", help="where the checkpoint goes (5.7 GB at full size), such as /dev/shm")
    return parser.parse_args(arguments)


def _shown(figures: Sequence[float]) -> list[str]:
    return [f"{figure:.1f}".replace("nan", "-") for figure in figures]


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    torch.manual_seed(0)
    for library in options.library:
        torch.ops.load_library(library)
    with timed("import transformers"):
        from transformers.models.llama import modeling_llama  # noqa: F401

    sources = [quantized_rows] * (set(options.layers) != {"bfloat16"}) + [dense_rows] * ("bfloat16" in options.layers)
    best: dict[str, list[float]] = {}
    for source in sources:
        for name, figures in source(options):
            print(name, *_shown(figures), flush=True)
            # A peer with two settings counts with the better one in each column.
            best[name] = [better(*pair) for better, *pair in zip(BETTER, figures, best.get(name, figures), strict=True)]
    rows = [[name, *_shown(figures)] for name, figures in best.items()]
    report.show(f"{options.prompt_tokens} tokens of prompt, {options.new_tokens} new ones", HEADER, rows)


if __name__ == "__main__":
    main()
