"""Folders that Sailfin writes, in their formats' own tools. `pip install -e ".[interop]"` brings those."""

import importlib.util
import shutil

import pytest
import torch

import sailfin
from sailfin.checkpoint.convert import convert, find_target
from sailfin.cli import main
from tests.folders import GPTQ, SHARDED, config_of, logits, relative_error, sample, write_dense_model

AWQ, CT = "awq-gemm-4bit-g128", "compressed-tensors"


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


def written(source, to, tmp_path):
    """From a sample, or from a dense model with these options of `sailfin quantize`."""
    out = tmp_path / "out"
    if source.startswith("--"):
        dtype = torch.bfloat16 if to == CT else torch.float16
        dense = write_dense_model(tmp_path / "dense", dtype=dtype, tie_word_embeddings=True, intermediate_size=384)
        with pytest.raises(SystemExit, match="0"):
            main(["quantize", str(dense), str(out), "--to", to, *source.split()])
    else:
        convert(sailfin.Checkpoint(sample(source)), out, find_target(to))
    return out


@needs("compressed_tensors")
@pytest.mark.parametrize(
    "source",
    [
        *(GPTQ, SHARDED, AWQ, "gptq-v2-4bit-g64-asym", "gptq-8bit-channel", "ct-mixed-w4-w8-fp8-h192"),
        *(
            f"--scheme {scheme}"
            for scheme in ("int2", "int3", "int4", "int6", "int8", "fp8", "mxfp8", "mxfp4", "nvfp4")
        ),
        "--group-size 256 --dense-head",
    ],
)
def test_compressed_tensors_through_transformers(source, tmp_path):
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    folder = written(source, CT, tmp_path)
    checkpoint, ours = sailfin.Checkpoint(folder), logits(sailfin.load(folder, "cpu", torch.float32))
    ways = [{}]
    # When asked to dequantize while loading, transformers applies the first config group to every layer.
    if len(config_of(folder)["quantization_config"]["config_groups"]) == 1:
        ways.append({"quantization_config": CompressedTensorsConfig(dequantize=True)})
    for options in ways:
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        assert relative_error(logits(model), ours) < 3e-2
        for module, weight in checkpoint.items():
            theirs = model.get_submodule(module).weight
            assert relative_error(theirs.float(), weight.dequantize()) < torch.finfo(theirs.dtype).eps, module
            if weight.scales.dtype == theirs.dtype:
                assert torch.equal(theirs, weight.dequantize(theirs.dtype)), module


@needs("gptqmodel")
@pytest.mark.parametrize(
    ("source", "to"),
    [
        *((source, to) for source in (AWQ, SHARDED, "--scheme int4") for to in ("gptq", "gptq_v2")),
        *((f"--scheme {scheme}", "gptq") for scheme in ("int2", "int3", "int8")),
        *((source, "awq") for source in (GPTQ, "gptq-v2-4bit-g64-asym", "--scheme int4")),
    ],
)
def test_gptq_and_awq_through_gptqmodel(source, to, tmp_path):
    from gptqmodel import BACKEND, GPTQModel

    folder = written(source, to, tmp_path)
    for file in sample(GPTQ).glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)
    backend = BACKEND.AWQ_TORCH if to == "awq" else BACKEND.GPTQ_TORCH
    model = GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.float16).model
    assert relative_error(logits(model), logits(sailfin.load(folder, "cpu", torch.float16))) < 5e-3
    for module, weight in sailfin.Checkpoint(folder).items():
        layer, identity = model.get_submodule(module), torch.eye(weight.shape[1], dtype=torch.float16)
        layer.bias = None
        assert torch.equal(layer(identity).T, weight.dequantize(torch.float16)), module
