"""Tokens a second of `sailfin run` on the CPU, beside transformers in bfloat16 and llama.cpp."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import sailfin

from . import report

PROMPT = "Write a long story about a lighthouse keeper."
Contender = Callable[[], float]


def conversation(model: Any, tokenizer: Any, tokens: int) -> Any:
    from sailfin.integrations.transformers.conversation import Conversation

    model.generation_config.min_new_tokens = tokens
    return Conversation(model, tokenizer, None, False, tokens, temperature=0)


def chat_speed(model: Any, tokenizer: Any, tokens: int) -> float:
    return conversation(model, tokenizer, tokens).answer(PROMPT, lambda piece: None).tokens_per_second


def llama_cpp_contender(path: str, ids: list[int], tokens: int) -> Contender:
    from llama_cpp import Llama

    @functools.cache
    def loaded(threads: int) -> Any:
        return Llama(path, n_ctx=len(ids) + tokens, n_threads=threads, n_threads_batch=threads, verbose=False)

    def speed() -> float:
        answer = loaded(torch.get_num_threads()).generate(ids, temp=0, repeat_penalty=1)
        times = [time.perf_counter() for _ in itertools.islice(answer, tokens)]
        return (len(times) - 1) / (times[-1] - times[0])

    return speed


def contenders(options: argparse.Namespace) -> dict[str, Contender]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    quantized = functools.partial(sailfin.load, options.model, "cpu", quantize=options.quantize)
    dense = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    models = {"Sailfin": sailfin.optimize(quantized()), "with --no-optimize": quantized(), "transformers": dense}
    found: dict[str, Contender] = {
        name: functools.partial(chat_speed, model, tokenizer, options.tokens) for name, model in models.items()
    }
    if options.gguf:
        ids = conversation(dense, tokenizer, options.tokens).encode(PROMPT)
        found["llama.cpp"] = llama_cpp_contender(options.gguf, ids, options.tokens)
    return found


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", default="int4")
    parser.add_argument("--gguf", help="the same model for llama.cpp, which needs llama-cpp-python")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)

    speeds, columns = contenders(options), []
    for threads in options.threads:
        torch.set_num_threads(threads)
        _warm_up, *rounds = [[speed() for speed in speeds.values()] for _ in range(1 + options.rounds)]
        columns.append([f"{statistics.median(each):.1f}" for each in zip(*rounds, strict=True)])
    header = "", *(f"threads: {threads}" for threads in options.threads)
    report.show(f"Tokens a second of {options.model}", header, zip(speeds, *columns, strict=True))


if __name__ == "__main__":
    main()
