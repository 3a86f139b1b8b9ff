"""Decoder layers of known structure, as their linear layers with one small kernel between each two."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ....kernels.glue import AddNorm, Attend, Glue, Heads, HeadWeights, Norm, Routing, Silu, Spec, glue_for
from ....kernels.packed import BACK_ENDS
from ....weight import FLOAT_DTYPES
from . import dense
from .angles import Angles
from .fusion import GATE_UP, QKV, Gated
from .joined import sharing_products, whole_of
from .modules import shadow

NO_WINDOW = 1 << 30
_EXACT_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_", "kernels-community/flash-attn")
Layer = Callable[[torch.Tensor], torch.Tensor]
Stream = tuple[torch.Tensor, torch.Tensor | None]  # a block's output, and the residual that is yet to be added to it


@dataclass(frozen=True)
class Family:
    """How an architecture differs from Llama, beyond what its modules show."""

    windows: str = "none"  # which layers see only the config's `sliding_window`: "all", or those "typed" so
    norm_offset: float = 0.0
    router: str | None = None  # its name, if the MLP is only a softmax router and its experts


FAMILIES = {
    "GemmaForCausalLM": Family(norm_offset=1.0),
    "Gemma3ForCausalLM": Family("typed", norm_offset=1.0),
    "GptOssForCausalLM": Family("typed", router="router"),
    "LlamaForCausalLM": Family(),
    "MistralForCausalLM": Family("all"),
    "MixtralForCausalLM": Family("all", router="gate"),
    "Phi3ForCausalLM": Family("all"),
    "Qwen2ForCausalLM": Family("typed"),
    "Qwen2MoeForCausalLM": Family("typed"),
    "Qwen3ForCausalLM": Family("typed"),
    "Qwen3MoeForCausalLM": Family("all", router="gate"),
}


def family_of(model: Any) -> Family | None:
    """None unless the parts that blocks replace are transformers' own."""
    family, home = FAMILIES.get(type(model).__name__), type(model).__module__
    if family is None or not home.startswith("transformers.models."):
        return None
    layers = list(model.model.layers)
    attentions = [getattr(layer, "self_attn", None) for layer in layers]
    parents = [parent for parent in (model.model, *layers, *attentions) if parent is not None]
    norms = [child for parent in parents for name, child in parent._modules.items() if name.endswith("norm")]
    if not all(_is_from(home, part) for part in (model.model, model.model.rotary_emb, *layers, *attentions, *norms)):
        return None
    exact = str(model.config._attn_implementation).startswith(_EXACT_ATTENTION)
    return family if exact and getattr(model.config, "is_causal", True) else None


def _is_from(home: str, module: Any) -> bool:
    return isinstance(module, nn.Module) and type(module).forward.__module__ == home


class Plan:
    """The blocks of a model as it is now, and the kernels that they need."""

    def __init__(self, model: Any, family: Family, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.family, self.dtype, self.device = model, family, dtype, device
        self.glue: Glue = glue_for(self.device)
        self.specs: set[Spec] = set()
        self._weights: list[torch.Tensor] = []
        layers = list(model.model.layers)[: model.config.num_hidden_layers]
        self.blocks = [Block(self, layer, index) for index, layer in enumerate(layers)]
        self._last_norm = self.norm(model.model.norm)
        self.angles = Angles(model.model.rotary_emb, dtype) if Angles.suits(model.model.rotary_emb) else None

    @classmethod
    def of(cls, model: Any) -> "Plan | None":
        family = family_of(model)
        if family is None or model.device.type not in BACK_ENDS or model.dtype not in FLOAT_DTYPES:
            return None
        plan = cls(model, family, model.device, model.dtype)
        return plan if plan.supported and all(map(plan._is_readable, plan._weights)) else None

    @property
    def supported(self) -> bool:
        return all(spec.supported for spec in self.specs if isinstance(spec, Norm | Heads))

    def build(self) -> Callable[..., Any]:
        """The model's own `forward`, running on these blocks."""
        self.glue.prepare(self.specs, self.device)
        for block in self.blocks:
            block.bind_norms()
        last_norm = self._last_norm()
        decoder = shadow(self.model.model, layers=self.blocks, norm=lambda stream: last_norm(*stream)[1])
        vars(decoder)["rotary_emb"] = self.angles or decoder.rotary_emb
        return functools.partial(type(self.model).forward, shadow(self.model, model=decoder))

    def norm_spec(self, module: Any) -> Norm:
        epsilon = module.eps if self.family.norm_offset else module.variance_epsilon
        return Norm(self.dtype, len(self.weight(module.weight)), float(epsilon), self.family.norm_offset)

    def norm(self, module: Any) -> Callable[[], AddNorm]:
        return functools.partial(self.glue.add_norm, self.need(self.norm_spec(module)), module.weight)

    def need(self, spec: Any) -> Any:
        self.specs.add(spec)
        return spec

    def weight(self, tensor: Any) -> Any:
        """Notes a tensor that kernels will read by its address."""
        self._weights += [] if tensor is None else [tensor]
        return tensor

    def _is_readable(self, tensor: torch.Tensor) -> bool:
        plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_contiguous()
        aligned = plain and (tensor.is_cpu or tensor.data_ptr() % 16 == 0)
        return aligned and (tensor.dtype, tensor.device) == (self.dtype, self.device)


class Block:
    """Stands for a decoder layer. Blocks hand each other a `Stream`, so that each sum goes into the next norm."""

    def __init__(self, plan: Plan, layer: Any, index: int) -> None:
        self.index, self.dtype, self.attention = index, plan.dtype, layer.self_attn
        config, attention = plan.model.config, self.attention
        windows = plan.family.windows
        slides = windows == "all" or (windows == "typed" and config.layer_types[index] == "sliding_attention")
        self.window = (config.sliding_window or NO_WINDOW) if slides else NO_WINDOW

        query_norm, key_norm = (attention._modules.get(name) for name in ("q_norm", "k_norm"))
        norm = query_norm and plan.norm_spec(query_norm)
        sinks = plan.weight(attention._parameters.get("sinks"))
        self.weights = HeadWeights(query_norm and query_norm.weight, plan.weight(key_norm and key_norm.weight), sinks)
        size, frequencies = attention.head_dim, plan.model.model.rotary_emb._buffers.get("inv_freq")
        turned = size // 2 if frequencies is None else len(frequencies)
        shape = size, attention.num_key_value_groups, turned
        self.heads = plan.need(Heads(plan.dtype, *shape, float(attention.scaling), norm, sinks is not None))

        self.qkv = attention._modules.get("qkv_proj") or _side_by_side([attention._modules[name] for name in QKV])
        self.output, self.mlp = attention.o_proj.forward, _mlp(plan, layer.mlp)
        names = ["input_layernorm", "post_attention_layernorm"]
        if "pre_feedforward_layernorm" in layer._modules:
            names = [names[0], "pre_feedforward_layernorm", names[1], "post_feedforward_layernorm"]
        self._unbound = [plan.norm(layer._modules[name]) for name in names]

    def bind_norms(self) -> None:
        self.before_attention, self.before_mlp, *self.after = (bind() for bind in self._unbound)

    def __call__(
        self, stream: Stream | torch.Tensor, sailfin_attend: Sequence[Attend] | None = None, **options: Any
    ) -> Stream:
        residual, x = self.before_attention(*(stream if type(stream) is tuple else (self._plain(stream), None)))
        if sailfin_attend is None:
            x = self._own_attention(x, options)
        else:
            operands = map(self._plain, (self.qkv(x), *options["position_embeddings"]))
            x = self.output(sailfin_attend[self.index](*operands))
        x = self._plain(x)
        residual, x = self.before_mlp(self.after[0](x, None)[1] if self.after else x, residual)
        x = self._plain(self.mlp(x))
        return self.after[1](x, None)[1] if self.after else x, residual

    def _own_attention(self, x: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        attention = self.attention
        if "qkv_proj" not in attention._modules:
            product = self.qkv(x)
            width = product.shape[-1] // (self.heads.group + 2)
            views = product.split([self.heads.group * width, width, width], -1)
            attention = shadow(attention, **{name: lambda _, y=y: y for name, y in zip(QKV, views, strict=True)})
        return type(attention).forward(attention, hidden_states=x, **options)[0]

    def _plain(self, x: Any) -> torch.Tensor:
        """As kernels read it. Other libraries' layers may give anything."""
        if type(x) is torch.Tensor and x.dtype is self.dtype and x.is_contiguous():
            return x
        return torch.empty(x.shape, dtype=self.dtype, device=x.device).copy_(x)


def _mlp(plan: Plan, mlp: Any) -> Layer:
    forward, children = vars(mlp).get("forward"), mlp._modules
    if isinstance(forward, Gated) and (joined := forward.whole()) is not None:
        first, down = joined.forward, mlp.down_proj.forward
        return lambda x: down(first(x))
    if hasattr(plan.glue, "route") and _is_from(type(plan.model).__module__, mlp):
        if _is_from(type(plan.model).__module__, children.get(plan.family.router)):
            return _mixture(plan, children[plan.family.router], mlp.experts)
        if type(children.get("act_fn", children.get("activation_fn"))).__name__ in ("SiLU", "SiLUActivation"):
            both = children.get("gate_up_proj") or dense.whole_of([children[name] for name in GATE_UP])
            if both is not None and hasattr(mlp.down_proj, "in_features") and mlp.down_proj.in_features % 8 == 0:
                silu = plan.need(Silu(plan.dtype, mlp.down_proj.in_features))
                return lambda x: mlp.down_proj(plan.glue.silu_gate(silu, both(x).to(plan.dtype).contiguous()))
    return lambda x: _first(mlp(x))


def _mixture(plan: Plan, router: Any, experts: nn.Module) -> Layer:
    normalises = getattr(router, "norm_topk_prob", True)
    routing = plan.need(Routing(plan.dtype, len(router.weight), router.top_k, normalises))
    weight, bias = router.weight, router._parameters.get("bias")

    def forward(x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        return experts(rows, *plan.glue.route(routing, F.linear(rows, weight, bias))).view_as(x)

    return forward


def _first(result: torch.Tensor | tuple) -> torch.Tensor:
    return result[0] if isinstance(result, tuple) else result


def _side_by_side(layers: Sequence[Any]) -> Layer:
    joined = whole_of(layers)
    whole = dense.whole_of(layers) if joined is None else joined.forward
    return whole or functools.partial(sharing_products, lambda x: torch.cat([layer(x) for layer in layers], -1))


def join_dense_layers(model: Any) -> None:
    for layer in model.model.layers if family_of(model) else ():
        dense.join([layer.self_attn._modules.get(name) for name in QKV])
        dense.join([layer.mlp._modules.get(name) for name in GATE_UP])
