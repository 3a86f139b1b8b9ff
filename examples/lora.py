"""Train a LoRA adapter on a quantized model, and print the loss on text that was held out.

python examples/lora.py HuggingFaceTB/SmolLM2-135M text.txt adapter --quantize int4
"""

import argparse
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import sailfin

WINDOW, HELD_OUT = 256, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a folder or a hub id")
parser.add_argument("text", type=Path, help="a UTF-8 file, whose last windows are held out")
parser.add_argument("out", help="a folder for the adapter")
parser.add_argument("--quantize", help="a scheme for a dense model, such as int4")
parser.add_argument("--dtype", help="float16, bfloat16 or float32")
parser.add_argument("--steps", type=int, default=30)
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
ids = tokenizer(arguments.text.read_text("utf-8-sig"), return_tensors="pt", verbose=False)["input_ids"][0]
if len(ids) < (needed := WINDOW * (HELD_OUT + 1)):
    parser.error(f"the text has {len(ids)} tokens, and at least {needed} are needed")
torch.manual_seed(0)
model = sailfin.load(arguments.model, dtype=arguments.dtype, quantize=arguments.quantize)
model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
windows = ids.unfold(0, WINDOW, WINDOW).to(model.device)
training, held_out = windows[:-HELD_OUT], windows[-HELD_OUT:]


def held_out_loss() -> float:
    with torch.no_grad():
        return model.eval()(held_out, labels=held_out).loss.item()


print(f"held-out loss before: {held_out_loss():.3f}")
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=5e-4)
model.train()
start = time.perf_counter()
for _ in range(arguments.steps):
    batch = training[torch.randint(len(training), (1,))]
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
seconds = time.perf_counter() - start
print(f"held-out loss after {arguments.steps} steps in {seconds:.0f} s: {held_out_loss():.3f}")
model.save_pretrained(arguments.out)
