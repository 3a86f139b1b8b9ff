"""Generate text with a model whose layers are shared between processes, one for each GPU or else on the CPU.

torchrun --nproc-per-node 2 examples/tensor_parallel.py HuggingFaceTB/SmolLM2-135M --quantize int4
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoTokenizer

import sailfin

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder or a hub id")
parser.add_argument("--quantize", help="a scheme for a dense model, such as int4")
parser.add_argument("--prompt", default="The capital of France is")
parser.add_argument("--max-new-tokens", type=int, default=32)
arguments = parser.parse_args()

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if on_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if on_gpus else "gloo")
mesh = init_device_mesh("cuda" if on_gpus else "cpu", (dist.get_world_size(),))

model = sailfin.load(arguments.model, quantize=arguments.quantize, mesh=mesh)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
ids = tokenizer(arguments.prompt, return_tensors="pt")["input_ids"].to(model.device)

torch.manual_seed(0)  # Every rank has to draw the same tokens.
tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=arguments.max_new_tokens)
if dist.get_rank() == 0:
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
dist.destroy_process_group()
