"""Every spelling of every config, on folders made up around known weights."""

import json
from dataclasses import replace

import pytest
import torch

import sailfin
from sailfin import Checkpoint, CheckpointError, SailfinError
from sailfin.checkpoint.schemas import patterns, schema_of
from sailfin.checkpoint.schemas.base import renamed
from tests.folders import K_PROJ, write_folder
from tests.weights import random_weight

CT = "compressed-tensors"
UP = "model.layers.0.mlp.up_proj"


def quantized(scheme, n=64, k=256, **options):
    return sailfin.quantize(torch.randn(n, k).half(), scheme, **options)


def assert_reads(folder, weights):
    """The folder gives these weights, and so does what its schema writes for them."""
    checkpoint = Checkpoint(folder)
    assert set(checkpoint) == set(weights)
    saved = schema_of(json.loads(json.dumps(checkpoint.schema.settings_to_save())))
    for module, weight in weights.items():
        read = checkpoint[module]
        assert torch.equal(read.dequantize(), weight.dequantize()), module
        saved.expect_outputs(module, weight.shape[0])
        assert torch.equal(saved.read(module, checkpoint.schema.write(module, read)).dequantize(), weight.dequantize())


def placed(folder, layers, settings, where):
    if where == "config":
        return write_folder(folder, layers, settings)
    if where == "text_config":
        return write_folder(folder, layers, text_config={"quantization_config": settings})
    write_folder(folder, layers)
    (folder / where).write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("format", "where", "settings"),
    [
        ("gptq", "config", {"quant_method": "gptq", "bits": 4, "group_size": 64, "damp_percent": 0.1, "new": 1}),
        ("gptq", "config", {"bits": 4.0, "group_size": 64, "true_sequential": True, "sym": 0}),
        ("gptq", "text_config", {"quant_method": "GPTQ", "bits": 4, "group_size": 64, "pack_dtype": "int32"}),
        ("gptq", "quantize_config.json", {"wbits": 4, "group_size": 64, "desc_act": False}),
        ("gptq", "config", {"quant_method": "gptq", "bits": 4, "group_size": 64, "checkpoint_format": "gptq"}),
        ("gptq_v2", "config", {"quant_method": "gptq", "bits": 4, "group_size": 64, "checkpoint_format": "gptq_v2"}),
        ("gptq_v2", "quantize_config.json", {"bits": 4, "group_size": 64, "format": "gptq_v2"}),
        ("awq", "config", {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}),
        ("awq", "config", {"quant_method": "awq", "bits": 4, "group_size": 64, "format": "GEMM"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64}),
        ("awq_gemv", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMV"}),
        ("awq_gemv", "config", {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemv"}),
    ],
)
def test_gptq_and_awq(format, where, settings, tmp_path):
    weight = random_weight(64, 256, groups=64, zeros="int")
    assert_reads(placed(tmp_path, {UP: weight.to_tensors(format)}, settings, where), {UP: weight})
    assert Checkpoint(tmp_path).format == format


@pytest.mark.parametrize(("k", "group_size", "shuffled"), [(256, -1, False), (192, 128, False), (256, 32, True)])
def test_gptq_groups(k, group_size, shuffled, tmp_path):
    weight = random_weight(32, k, groups=group_size, shuffled=shuffled)
    settings = {"bits": 4, "group_size": group_size, "desc_act": shuffled}
    assert_reads(write_folder(tmp_path, {UP: weight.to_tensors("gptq")}, settings), {UP: weight})


def test_weight_file_stem(tmp_path):
    weight = random_weight(32, 128)
    settings = {"bits": 4, "group_size": 128, "model_file_base_name": "gptq_model-4bit-128g"}
    write_folder(tmp_path, {UP: random_weight(32, 128).to_tensors("gptq")}, settings, "gptq_model-4bit-32g.safetensors")
    write_folder(tmp_path, {UP: weight.to_tensors("gptq")}, settings, "gptq_model-4bit-128g.safetensors")
    assert_reads(tmp_path, {UP: weight})


def test_onnx_side_file_is_not_gptq(tmp_path):
    settings = {"per_channel": True, "reduce_range": True}
    checkpoint = Checkpoint(placed(tmp_path, {UP: {"weight": torch.ones(2, 2)}}, settings, "quantize_config.json"))
    assert checkpoint.format == "dense" and not checkpoint


@pytest.mark.parametrize(
    ("word", "producer", "warns"),
    [(0x7777771F, "gptqmodel:2.0", False), (0x7777772F, "auto_gptq:0.7", False), (0x7777771F, None, True)],
)
def test_v1_wraparound_follows_the_producer(word, producer, warns, tmp_path, caplog):
    weight = replace(random_weight(8, 128), zeros=torch.tensor([0, 3, 8, 8, 8, 8, 8, 8], dtype=torch.uint8)[:, None])
    tensors = weight.to_tensors("gptq") | {"qzeros": torch.tensor([[word]], dtype=torch.int32)}
    settings = {"bits": 4, "group_size": 128, "sym": False, "meta": producer and {"quantizer": [producer]}}
    assert_reads(write_folder(tmp_path, {UP: tensors}, settings), {UP: weight})
    assert ("all-ones" in caplog.text) == warns


def test_wrong_version_label(tmp_path, caplog):
    weight = random_weight(8, 128)
    settings = {"bits": 4, "group_size": 128, "sym": True, "checkpoint_format": "gptq"}
    assert_reads(write_folder(tmp_path, {UP: weight.to_tensors("gptq_v2")}, settings), {UP: weight})
    assert "labelled GPTQ v1" in caplog.text


def test_dynamic_rules_and_wrong_lists(tmp_path):
    sizes = {
        "model.layers.0.self_attn.q_proj": 32,
        K_PROJ: 32,
        "model.layers.1.self_attn.k_proj": 128,  # an exclusion goes first, and the tensors say that it is quantized
        "model.layers.0.self_attn.o_proj": 128,  # patterns match from the start
        "model.layers.0.mlp.experts.3.up_proj": 64,
        "model.layers.0.mlp.experts.30.up_proj": 128,
        "lm_head": 128,
    }
    rules = {
        "+:.*[qkv]_proj": {"group_size": 32},
        ".*q_proj": {"group_size": 16},
        "o_proj": {"group_size": 16},
        r".*experts\.3\.": {"group_size": 64},
        r"-:model\.layers\.1\.": {},
    }
    settings = {"bits": 4, "group_size": 128, "dynamic": rules, "modules_in_block_to_quantize": [["mlp.up_proj"]]}
    weights = {module: random_weight(16, 256, groups=size) for module, size in sizes.items()}
    assert_reads(write_folder(tmp_path, {m: w.to_tensors("gptq") for m, w in weights.items()}, settings), weights)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "checkpoint_format": "marlin"},
        {"quant_method": "gptq", "is_marlin_format": True},
        {"quant_method": "marlin"},
    ],
)
@pytest.mark.parametrize("group_size", [128, -1])
def test_legacy_marlin(settings, group_size, tmp_path):
    weight = random_weight(256, 256, groups=group_size, bias=True)
    tensors = weight.to_tensors("marlin_legacy") | {"workspace": torch.zeros(32, dtype=torch.int32)}
    assert_reads(write_folder(tmp_path, {UP: tensors}, settings | {"bits": 4, "group_size": group_size}), {UP: weight})


@pytest.mark.parametrize("settings", [{"quant_method": "exl2", "version": "0.1.8", "bits": 4.25, "head_bits": 6}, None])
def test_exl2_with_a_padded_head_and_a_stale_index(settings, tmp_path):
    tensors = quantized("int6", 44, symmetric=True).to_tensors("exl2", lossy=True)
    write_folder(tmp_path, {"lm_head": tensors}, settings, "output.safetensors", vocab_size=44)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "model-00001-of-00002.safetensors"}}')
    assert_reads(tmp_path, {"lm_head": sailfin.from_tensors("exl2", tensors, out_features=44)})


@pytest.mark.parametrize(("name", "arch"), [("weight", None), ("qweight", None), ("weight", 70)])
def test_eetq(name, arch, tmp_path):
    weight = quantized("int8")
    tensors = renamed(weight.to_tensors("ft", arch=arch or 80), {"weight": name})
    write_folder(tmp_path, {UP: tensors}, {"quant_method": "eetq", "weights": "int8"})
    assert torch.equal(Checkpoint(tmp_path, eetq_arch=arch)[UP].dequantize(), weight.dequantize())


def hqq_settings(nbits, axis=1):
    return {"weight_quant_params": {"nbits": nbits, "group_size": 64, "axis": axis, "view_as_float": False}}


@pytest.mark.parametrize("nbits", [1, 2, 3, 4, 5, 6, 8])
def test_hqq(nbits, tmp_path):
    weight = random_weight(32, 128, f"int{nbits}", 64, zeros="float", bias=True)
    settings = {"quant_method": "hqq", "quant_config": hqq_settings(nbits), "skip_modules": ["lm_head"]}
    assert_reads(write_folder(tmp_path, {UP: weight.to_tensors("hqq")}, settings), {UP: weight})


def test_hqq_by_module_and_as_floats(tmp_path):
    weights = {UP: random_weight(32, 128, "int2", 64, zeros="float"), K_PROJ: random_weight(32, 128, groups=64)}
    layers = {module: weight.to_tensors("hqq") for module, weight in weights.items()}
    layers[UP] |= {"W_q": layers[UP]["W_q"].view(torch.float16), "view_as_float": torch.tensor(1, dtype=torch.uint8)}
    config = {"mlp.up_proj": hqq_settings(2), "self_attn.k_proj": hqq_settings(4)}
    assert_reads(write_folder(tmp_path, layers, {"quant_method": "hqq", "quant_config": config}), weights)
    write_folder(tmp_path, layers, {"quant_method": "hqq", "quant_config": hqq_settings(4)})
    with pytest.raises(SailfinError, match=f"{UP}: .*nbits is 2"):
        Checkpoint(tmp_path)[UP]


def test_hqq_along_axis_0_is_dense(tmp_path, caplog):
    codes, scale, zero = torch.randint(256, (64, 32), dtype=torch.uint8), torch.rand(1, 32), torch.rand(1, 32)
    tensors = {"W_q": codes, "scale": scale, "zero": zero, "shape": torch.tensor([16, 128]), "bias": torch.ones(16)}
    checkpoint = Checkpoint(
        write_folder(tmp_path, {UP: tensors}, {"quant_method": "hqq", "quant_config": hqq_settings(8, 0)})
    )
    assert not checkpoint and "axis 0" in caplog.text and checkpoint.dense_names == [f"{UP}.weight", f"{UP}.bias"]
    assert torch.equal(checkpoint.read_dense(f"{UP}.weight"), ((codes - zero) * scale).view(16, 128))


def ct_settings(format, weights, targets=("Linear",), **more):
    group = {"targets": list(targets), "weights": weights}
    return {"quant_method": CT, "format": format, "config_groups": {"group_0": group}, "ignore": ["lm_head"]} | more


def fp8_weight(n, k, block):
    return random_weight(n, k, "e4m3", block[1], block_rows=block[0], scale_dtype=torch.float32)


INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
FP4 = {"num_bits": 4, "type": "float"}


@pytest.mark.parametrize(
    ("format", "weights", "make"),
    [
        *[
            ("pack-quantized", INT4 | {"actorder": order}, lambda: random_weight(24, 128, groups=32))
            for order in (None, "weight", "static")
        ],
        *[
            (
                "pack-quantized",
                INT4 | {"actorder": order, "symmetric": False},
                lambda: random_weight(24, 128, groups=32, zeros="int", shuffled=True),
            )
            for order in ("group", "dynamic", True)
        ],
        ("pack-quantized", {"num_bits": 8, "type": "int", "strategy": "channel"}, lambda: quantized("int8")),
        ("float-quantized", FP8 | {"strategy": "tensor"}, lambda: fp8_weight(32, 64, (32, 64))),
        ("naive-quantized", FP8 | {"strategy": "channel"}, lambda: quantized("fp8")),
        (
            "float-quantized",
            FP8 | {"strategy": "block", "block_structure": [128, 128]},
            lambda: fp8_weight(192, 320, (128, 128)),
        ),
        ("nvfp4-pack-quantized", FP4 | {"strategy": "tensor_group", "group_size": 16}, lambda: quantized("nvfp4")),
        ("mxfp4-pack-quantized", FP4 | {"strategy": "group", "group_size": 32}, lambda: quantized("mxfp4")),
        ("mxfp8-quantized", FP8 | {"strategy": "group", "group_size": 32}, lambda: quantized("mxfp8")),
    ],
)
def test_compressed_tensors(format, weights, make, tmp_path):
    weight = make()
    assert_reads(write_folder(tmp_path, {UP: weight.to_tensors(CT)}, ct_settings(format, weights)), {UP: weight})


@pytest.mark.parametrize(("strategy", "shape"), [("channel", (16, 1)), ("tensor", (1,))])
@pytest.mark.parametrize("symmetric", [True, False])
def test_int_quantized(strategy, shape, symmetric, tmp_path):
    tensors = {"weight": torch.randint(-128, 128, (16, 64), dtype=torch.int8), "weight_scale": torch.rand(shape)}
    tensors |= {} if symmetric else {"weight_zero_point": torch.randint(-9, 9, shape, dtype=torch.int8)}
    weights = {"num_bits": 8, "type": "int", "strategy": strategy, "symmetric": symmetric}
    checkpoint = Checkpoint(write_folder(tmp_path, {UP: tensors}, ct_settings("int-quantized", weights)))
    dense = (tensors["weight"].float() - tensors.get("weight_zero_point", 0)) * tensors["weight_scale"]
    assert torch.equal(checkpoint[UP].dequantize(), dense)
    written = checkpoint.schema.write(UP, checkpoint[UP])
    assert written.keys() == tensors.keys() and all(torch.equal(written[name], tensors[name]) for name in tensors)


def test_compressed_tensors_targets(tmp_path):
    sizes = {UP: 16, "model.layers.1.mlp.up_proj": 32, K_PROJ: 64, "lm_head": 64, "model.embed_tokens": 128}
    targets = {64: "Linear", 128: "Embedding", 32: "re:.*up_proj$", 16: UP}
    groups = {
        f"group_{size}": {"targets": [target], "format": "pack-quantized", "weights": INT4 | {"group_size": size}}
        for size, target in targets.items()
    }
    weights = {module: random_weight(8, 256, groups=size) for module, size in sizes.items()}
    settings = ct_settings("mixed-precision", None, config_groups=groups)
    assert_reads(write_folder(tmp_path, {m: w.to_tensors(CT) for m, w in weights.items()}, settings), weights)


@pytest.mark.parametrize(
    ("settings", "scale", "make"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale", lambda: fp8_weight(32, 64, (32, 64))),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "weight_scale", lambda: quantized("fp8")),
        (
            {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128], "ignored_layers": ["mlp.up"]},
            "weight_scale_inv",
            lambda: fp8_weight(576, 384, (128, 128)),
        ),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]},
            "weight_scale_inv",
            lambda: random_weight(64, 256, "e4m3", 128, block_rows=128, scale_dtype=torch.float8_e8m0fnu),
        ),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "weight_scale_inv", lambda: quantized("mxfp8")),
    ],
)
def test_fp8(settings, scale, make, tmp_path):
    weight = make()
    tensors = renamed(weight.to_tensors("fp8"), {"weight_scale": scale})
    assert_reads(write_folder(tmp_path, {UP: tensors}, settings), {UP: weight})


@pytest.mark.parametrize("where", ["config", "hf_quant_config.json"])
@pytest.mark.parametrize(
    ("algorithm", "schemes"),
    [
        ("NVFP4", ["nvfp4"]),
        ("W4A16_NVFP4", ["nvfp4"]),
        ("FP8", ["fp8"]),
        ("MXFP8", ["mxfp8"]),
        ("MIXED_PRECISION", ["nvfp4", "fp8", "mxfp8"]),
    ],
)
def test_modelopt(algorithm, schemes, where, tmp_path):
    weights = {f"model.{scheme}": quantized(scheme) for scheme in schemes}
    layers = {
        module: renamed(weight.to_tensors(module[6:]), {"global_scale": "weight_scale_2"})
        | {"input_scale": torch.ones(())}
        for module, weight in weights.items()
    }
    settings = {"quant_algo": algorithm, "exclude_modules": ["model.visual*"], "kv_cache_quant_algo": None}
    settings |= {"quantized_layers": {"model.fp8": {"quant_algo": "FP8"}}} if len(schemes) > 1 else {}
    settings = {"quant_method": "modelopt"} | settings if where == "config" else {"quantization": settings}
    assert_reads(placed(tmp_path, layers, settings, where), weights)


GPTQ4, AWQ4 = ({"quant_method": method, "bits": 4, "group_size": 128} for method in ("gptq", "awq"))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "no `quant_method`"),
        *[(GPTQ4 | {"checkpoint_format": layout}, layout) for layout in ("gptq_p", "bitblas")],
        (GPTQ4 | {"pack_dtype": "int16"}, "pack_dtype: int16"),
        (GPTQ4 | {"rotation": "hadamard"}, "rotation"),
        (GPTQ4 | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ4 | {"bits": "four"}, "`bits` must be a whole number"),
        (GPTQ4 | {"bits": None}, "lacks `bits`"),
        (GPTQ4 | {"dynamic": ["a"]}, "`dynamic` must be an object"),
        (GPTQ4 | {"dynamic": {"+:(": {}}}, "pattern '\\('"),
        *[(AWQ4 | {"version": layout}, layout) for layout in ("gemv_fast", "marlin")],
        (AWQ4 | {"backend": "llm-awq"}, "llm-awq"),
        (ct_settings("marlin-24", INT4), "marlin-24"),
        (ct_settings("pack-quantized", INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (ct_settings("pack-quantized", INT4, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "eetq", "weights": "int4"}, "int4"),
    ],
)
def test_refused_by_name(settings, named, tmp_path):
    write_folder(tmp_path, {UP: random_weight(32, 128).to_tensors("gptq")}, settings)
    with pytest.raises(CheckpointError, match=named):
        dict(Checkpoint(tmp_path))


def test_scaled_activations_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"mlp\.act: .*scaled activation"):
        dict(Checkpoint(write_folder(tmp_path, {"mlp.act": {"scales": torch.ones(8)}}, AWQ4)))


def test_a_runaway_pattern_is_stopped(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.01)
    with pytest.raises(CheckpointError, match="cannot be used"):
        patterns.Patterns(["(a|aa)+$"]).first("a" * 80 + "b")


def test_spelled_out_names_keep_their_turn():
    rules = patterns.Patterns([r"a\.b$", "a.*c", r"^a\.c$", r"b\.c$", ".*b"])
    assert [rules.first(name) for name in ("a.b", "a.c", "b.c", "a.bb", "x.c")] == [0, 1, 3, 4, None]


def test_any_value_of_any_key_gives_weights_or_our_error(tmp_path):
    weight = random_weight(64, 256, groups=32)
    cases = [
        ("gptq", GPTQ4 | {"group_size": 32}, "sym format dynamic meta model_file_base_name"),
        ("awq", AWQ4 | {"group_size": 32}, "version backend"),
        (CT, ct_settings("pack-quantized", INT4), "sparsity_config quantization_status"),
        ("hqq", {"quant_method": "hqq"}, "quant_config"),
    ]
    junk = [None, True, -3, 0, 1e400, 2**70, "", "x", [], [[]], {}, {"x": 1}, {"x": {"weights": 1, "bits": []}}]
    for format, settings, more_keys in cases:
        write_folder(tmp_path, {UP: weight.to_tensors(format)}, settings)
        variants = [settings | {key: value} for key in (*settings, *more_keys.split()) for value in junk]
        if format == CT:
            keys = (*INT4, "actorder", "block_structure", "stored", "format")
            variants += [ct_settings("pack-quantized", INT4 | {key: value}) for key in keys for value in junk]
        for variant in variants:
            (tmp_path / "config.json").write_text(json.dumps({"quantization_config": variant}))
            try:
                read = Checkpoint(tmp_path)[UP]
            except SailfinError:
                continue
            assert torch.equal(read.dequantize(), weight.dequantize()), variant
