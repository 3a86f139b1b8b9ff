"""A whole model through `sailfin.load` and `generate`: load time, first token, tokens per second and peak memory."""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

import sailfin

from .synthetic import SHAPES, write_gptq


class TokenClock:
    """A streamer for `generate`, which hands it the prompt and then each token, once that is on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@contextmanager
def timed(step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    print(f"{step:<24}{time.perf_counter() - start:9.2f} s", flush=True)


def generate(model: torch.nn.Module, prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
    """Seconds to the first token, and tokens per second after it."""
    clock = TokenClock()
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "streamer": clock}
    with torch.inference_mode():
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, **options)
    start, first, *_, last = clock.times
    return first - start, (len(clock.times) - 2) / (last - first)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--scratch", help="where the checkpoint goes (5.7 GB at full size), such as /dev/shm")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)

    with timed("import transformers"):
        from transformers.models.llama import modeling_llama  # noqa: F401
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        with timed("write the checkpoint"):
            write_gptq(Path(folder), **SHAPES[options.shape])
        with timed("sailfin.load"):
            model = sailfin.load(folder, options.device)
    on_gpu = model.device.type == "cuda"
    prompt = torch.randint(model.config.vocab_size, (1, options.prompt_tokens), device=model.device)
    with timed("compile and warm up"):
        if on_gpu:
            from sailfin.kernels.cuda.warmup import warm_model

            warm_model(model, model.dtype)
        generate(model, prompt, 2)
    first, speed = generate(model, prompt, options.new_tokens)
    with torch.inference_mode():
        if not model(prompt, logits_to_keep=1).logits.isfinite().all():
            raise SystemExit("the logits are not finite")

    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{'first token':<24}{first * 1e3:9.1f} ms after {options.prompt_tokens} prompt tokens")
    print(f"{'decoding':<24}{speed:9.1f} tokens/s over {options.new_tokens} tokens")
    print(f"{'peak memory':<24}{peak / 1e9:9.2f} GB on {torch.cuda.get_device_name() if on_gpu else 'the host'}")


if __name__ == "__main__":
    main()
