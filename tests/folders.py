"""Sample and made-up model folders."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

SAMPLE_ROOT = Path(__file__).parent / "data" / "checkpoints"
SAMPLES = sorted(path.name for path in SAMPLE_ROOT.iterdir() if path.is_dir())
GPTQ, SHARDED = "gptq-4bit-g128-sym", "gptq-dynamic-lmhead-sharded"
K_PROJ = "model.layers.0.self_attn.k_proj"


def sample(name):
    return SAMPLE_ROOT / name / "model"


def expected(name):
    return load_file(SAMPLE_ROOT / name / "expected.safetensors")


def copy_of(name, tmp_path):
    return Path(shutil.copytree(sample(name), tmp_path / "model", copy_function=shutil.copyfile))


def all_tensors(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def edit_config(folder, settings=None, **top_level):
    config = config_of(folder) | top_level
    if settings:
        config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, changes):
    """For a folder of one file. None removes a tensor."""
    tensors = {name: tensor for name, tensor in (all_tensors(folder) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors")


def write_folder(folder, layers, settings=None, file="model.safetensors", dense=None, **config):
    """`layers` maps each module to its tensors by short name."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"{module}.{part}": tensor for module, parts in layers.items() for part, tensor in parts.items()}
    save_file({name: tensor.contiguous().clone() for name, tensor in (tensors | (dense or {})).items()}, folder / file)
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return folder


def write_dense_model(folder, model_type="llama", dtype=torch.float16, **changes):
    """A tiny model as transformers saves it, with the tokenizer of a sample."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 256}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | tokens | changes), dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(folder)
    for file in sample(GPTQ).glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)
    return folder


def logits(model, input_ids=None):
    input_ids = torch.arange(3, 19)[None] if input_ids is None else input_ids
    with torch.no_grad():
        return model(input_ids.to(model.device)).logits.float().cpu()


def relative_error(actual, wanted):
    return float((actual - wanted).norm() / wanted.norm())


def act_order_copy(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    indices = {name: tensor for name, tensor in all_tensors(folder).items() if name.endswith("g_idx")}
    edit_tensors(folder, {name: groups[torch.randperm(len(groups))] for name, groups in indices.items()})
    edit_config(folder, {"desc_act": True})
    (folder / "quantize_config.json").unlink()
    return folder


def quantized_experts(folder, family, settings, make, **changes):
    """A dense model but for its four experts, each matrix of which is `make(module, n, k)`."""
    from sailfin.checkpoint.schemas import schema_of

    sizes = {"num_local_experts": 4, "intermediate_size": 192} if family == "mixtral" else {"num_experts": 4}
    write_dense_model(
        folder, family, torch.float32, **{"moe_intermediate_size": 192, "num_experts_per_tok": 2} | sizes | changes
    )
    tensors = {}
    for name, dense in all_tensors(folder).items():
        if ".experts." in name:
            module = name.removesuffix(".weight")
            parts = schema_of(settings).write(module, make(module, *dense.shape))
            tensors |= {name: None} | {f"{module}.{part}": tensor.clone() for part, tensor in parts.items()}
    edit_tensors(folder, tensors)
    edit_config(folder, quantization_config=settings)
    return folder


def dense_logits(folder, tmp_path):
    """From transformers alone, on the decoded weights."""
    from transformers import AutoModelForCausalLM

    from sailfin import Checkpoint
    from sailfin.checkpoint.convert import convert

    convert(Checkpoint(folder), tmp_path / "dense", None)
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return logits(model)
