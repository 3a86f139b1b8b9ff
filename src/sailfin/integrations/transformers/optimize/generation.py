"""transformers' own `generate`, run on a shadow of the model whose `forward` takes the fastest path that is right."""

import contextlib
import copy
import logging
from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

from ....errors import last_line
from ....nn.packed import PackedWeight
from . import graphs
from .blocks import NO_WINDOW, Plan
from .context import Context, is_ordinary
from .modules import Override, all_untouched, shadow

logger = logging.getLogger(__name__)

# transformers renamed it between the releases that we support.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
TOLERANCE = 0.05  # between the logits from a static and a dynamic cache, relative to their size
_RECORDS = ("output_attentions", "output_hidden_states", "output_router_logits")
_STEP_INPUTS = {"input_ids", "position_ids", "attention_mask", CACHE, "use_cache", "logits_to_keep", "return_dict"}


class Generate(Override):
    """Nothing but verdicts outlives a call, so each call sees the weights, adapters and hooks as they are then."""

    method = "generate"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.verdicts: dict[Any, bool] = {}  # whether blocks can be built, and whether a kind of step can be graphed

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model = self.module
        with graphs.generating():
            if not _is_plain_call(model, options):
                return self.__wrapped__(*arguments, **options)
            with contextlib.closing(Forward(model, self.verdicts)) as forward:
                return type(model).generate(shadow(model, forward=forward), *arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"verdicts": {}}


def _is_plain_call(model: Any, options: dict[str, Any]) -> bool:
    settings = options.get("generation_config") or model.generation_config
    special = options.get("cache_implementation", settings.cache_implementation) not in (None, "dynamic")
    special |= options.get("custom_generate") is not None or getattr(options.get(CACHE), "is_compileable", False)
    special |= model.training or model.config.is_encoder_decoder or model.device.type not in ("cpu", "cuda")
    special |= "forward" in vars(model) or getattr(model, "_compiled_call_impl", None) is not None
    special |= any(getattr(model.config, name, False) for name in _RECORDS)
    return not (special or torch.is_autocast_enabled(model.device.type) or torch.compiler.is_compiling())


class Forward(Override):
    """The model's `forward` for one call of `generate`."""

    def __init__(self, model: Any, verdicts: dict[Any, bool]) -> None:
        super().__init__(model)
        self._verdicts, self._device, self._modules = verdicts, model.device, list(model.modules())[1:]
        self._kind = self._device, model.dtype, frozenset(map(type, self._modules))
        self._hook_count, self._untouched = -1, False
        self._plan: Plan | None = None
        self._on_blocks = self._build_blocks()
        self._context: Context | None = None
        self._lane: graphs.Lane | None = None
        self._replay: Callable[[], torch.Tensor] | None = None
        self._warm = False

    def close(self) -> None:
        self._context = self._replay = None
        if self._lane is not None:
            self._lane.give_back()

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        records = torch.is_grad_enabled() or any(inputs.get(name) for name in _RECORDS)
        if arguments or records or not self._may_skip_modules():
            return self.__wrapped__(*arguments, **inputs)
        if self._is_step(inputs) and self._enter(inputs[CACHE]) and (logits := self._step(inputs)) is not None:
            return CausalLMOutputWithPast(logits=logits, **{CACHE: inputs[CACHE]})
        self._context = self._replay = None
        return (self._on_blocks or self.__wrapped__)(**inputs)

    def _build_blocks(self) -> Callable[..., Any] | None:
        if self._verdicts.get(self._kind, True) and self._may_skip_modules() and (plan := Plan.of(self.module)):
            with self._trying(self._kind, "its small kernels failed"):
                forward, self._plan = plan.build(), plan
                return forward
        return None

    @contextlib.contextmanager
    def _trying(self, key: Any, reason: str) -> Any:
        """A fast path that fails is given up, with a note. A fault of the model's own then shows on the slow one."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._verdicts[key] = False
            logger.warning(
                "%s decodes more slowly, because %s: %s", type(self.module).__name__, reason, last_line(error)
            )

    def _may_skip_modules(self) -> bool:
        count = torch.utils.hooks.RemovableHandle.next_id  # It grows with every hook that is registered anywhere.
        if count != self._hook_count:
            self._hook_count, self._untouched = count, all_untouched(self._modules)
        return self._untouched

    def _is_step(self, inputs: dict[str, Any]) -> bool:
        """Whether this is one more token for each sequence in a cache, and nothing else."""
        ids, positions, mask, cache = (inputs.get(n) for n in ("input_ids", "position_ids", "attention_mask", CACHE))
        if ids is None or positions is None or cache is None or ids.shape[1:] != (1,) or not inputs.get("use_cache"):
            return False
        if mask is not None and getattr(mask, "shape", None) != (len(ids), cache.get_seq_length() + 1):
            return False
        if any(value is not None and value is not False for n, value in inputs.items() if n not in _STEP_INPUTS):
            return False
        return positions.shape in (ids.shape, (1, 1)) and type(inputs.get("logits_to_keep", 1)) is int

    def _enter(self, cache: Any) -> bool:
        """Whether a step can run on this cache, which then has a context."""
        if self._context is not None and self._context.follows(cache):
            return True
        self._context = self._replay = None
        if not is_ordinary(cache) or {layer.keys.device for layer in cache.layers} != {self._device}:
            return False
        self._key = *self._kind, self._plan is None, len(cache.layers[0].keys)
        if not (self._fits_blocks(cache) if self._plan else self._is_static_worthwhile()):
            return False
        with torch.inference_mode(False), torch.no_grad():
            self._context = context = Context(cache)
        if self._plan is None:
            self._options = {"attention_mask": context.mask, "use_cache": True}
            return True
        attend = [
            self._plan.glue.attention(
                block.heads, block.weights, history, min(block.window, getattr(layer, "sliding_window", NO_WINDOW))
            )
            for block, layer, history in zip(self._plan.blocks, cache.layers, context.histories, strict=True)
        ]
        # transformers passes on a mask of four axes as it is, and blocks read the context's.
        self._options = {"attention_mask": context.mask[:, None, None], "use_cache": False, "sailfin_attend": attend}
        return True

    def _fits_blocks(self, cache: Any) -> bool:
        config, blocks = self.module.config, self._plan.blocks if self._plan else []
        first = cache.layers[0].keys
        expected = len(first), config.num_key_value_heads, blocks[0].heads.size, blocks[0].dtype
        found = {(*t.shape[:2], t.shape[3], t.dtype) for layer in cache.layers for t in (layer.keys, layer.values)}
        lengths = {layer.get_seq_length() for layer in cache.layers}
        return len(blocks) == len(cache.layers) and found == {expected} and len(lengths) == 1

    def _is_static_worthwhile(self) -> bool:
        """A model's own attention gains from a static cache only in a graph."""
        model = self.module
        if self._device.type not in graphs.DEVICE_TYPES or not self._verdicts.get(self._key, True):
            return False
        return model._can_compile_fullgraph and model.config._attn_implementation in ("sdpa", "eager")

    def _step(self, inputs: dict[str, Any]) -> torch.Tensor | None:
        """None, with the cache as it was, if the model has to take this step itself."""
        context: Any = self._context
        if len(inputs["input_ids"]) != context.batch:
            return None
        context.feed(inputs["input_ids"], inputs["position_ids"], inputs.get("attention_mask"))
        if self._device.type in graphs.DEVICE_TYPES and self._key not in self._verdicts:
            logits = self._try_out(inputs)
        else:
            if self._warm and self._replay is None and self._verdicts.get(self._key):
                self._capture()
            logits = (self._replay or self._run)()
        if logits is not None:
            self._warm = True
            context.advance()
        return logits

    def _run(self) -> torch.Tensor:
        context: Any = self._context
        inputs = self._options | {"input_ids": context.ids, "position_ids": context.positions}
        if self._on_blocks is None:
            logits = self.__wrapped__(**inputs, **{CACHE: context.as_static_cache()}).logits
        else:
            logits = self._on_blocks(**inputs).logits
        context.device_length.add_(1)
        return logits

    def _try_out(self, inputs: dict[str, Any]) -> torch.Tensor | None:
        """The first step of its kind, which decides whether such steps are graphed."""
        with self._trying(self._key if self._plan is None else self._kind, "it cannot run on a static cache"):
            with torch.inference_mode(False), torch.no_grad(), graphs.Watch() as watch:
                logits = self._run()
            if self._plan is None:
                twin = copy.copy(inputs[CACHE])
                twin.layers = [copy.copy(layer) for layer in twin.layers]
                expected = self.__wrapped__(**inputs | {CACHE: twin}).logits.float()
                if not (logits - expected).norm() <= TOLERANCE * expected.norm():
                    raise ValueError("the logits differ")
            if watch.obstacle:
                logger.info(
                    "%s decodes without a CUDA graph, because of %s", type(self.module).__name__, watch.obstacle
                )
            self._verdicts[self._key] = watch.obstacle is None
            return logits if self._plan or watch.obstacle is None else None
        self._plan = self._on_blocks = None
        return None

    def _capture(self) -> None:
        # Layers refuse some new weights once they were captured, but these graphs end with the call.
        layers = [vars(vars(m).get("joined", m)) for m in self._modules if isinstance(m, PackedWeight)]
        unmarked = [state for state in layers if not state["_captured"]]
        self._lane = self._lane or graphs.Lane.take(self._device)
        with self._trying(self._key, "its step could not be captured"):
            self._replay = self._lane.capture(self._run)
        for state in unmarked:
            state["_captured"] = False
