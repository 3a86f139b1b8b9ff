"""transformers' own `generate`, run on a shadow of the model whose `forward` takes the fastest path that is right."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from transformers import StoppingCriteria
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from ....errors import last_line
from . import graphs
from .blocks import NO_WINDOW, Plan
from .context import Context, is_ordinary
from .joined import multiplying_layers
from .modules import Override, all_untouched, shadow

logger = logging.getLogger(__name__)

# transformers renamed it between the releases that we support.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
TOLERANCE = 0.05  # between the logits from a static and a dynamic cache, relative to their size
_RECORDS = ("output_attentions", "output_hidden_states", "output_router_logits")
_FED = ("input_ids", "position_ids", "attention_mask")
_STEP_INPUTS = {*_FED, CACHE, "use_cache", "logits_to_keep", "return_dict"}


class Generate(Override):
    """Nothing but verdicts outlives a call, so each call sees the weights, adapters and hooks as they are then."""

    method = "generate"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.verdicts: dict[Any, bool] = {}  # whether blocks can be built, and whether a kind of step can be graphed

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model = self.module
        with graphs.generating():
            if not _is_plain_call(model, arguments, options):
                return self.__wrapped__(*arguments, **options)
            with contextlib.closing(Forward(model, self.verdicts)) as forward:
                criteria = functools.partial(_criteria_with_head_start, forward)
                twin = shadow(model, forward=forward, _get_stopping_criteria=criteria)
                return type(model).generate(twin, *arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"verdicts": {}}


def _is_plain_call(model: Any, arguments: tuple, options: dict[str, Any]) -> bool:
    settings = options.get("generation_config"), *arguments[1:2], model.generation_config
    caches = options.get("cache_implementation"), *(getattr(each, "cache_implementation", None) for each in settings)
    # Gemma's checkpoints ask for "hybrid", which transformers takes as the default.
    special = next(filter(None, caches), "dynamic") not in ("dynamic", "hybrid")
    special |= options.get("custom_generate") is not None or getattr(options.get(CACHE), "is_compileable", False)
    special |= model.training or model.config.is_encoder_decoder or model.device.type not in ("cpu", "cuda")
    special |= "forward" in vars(model) or getattr(model, "_compiled_call_impl", None) is not None
    special |= any(getattr(model.config, name, False) for name in _RECORDS)
    return not (special or torch.is_autocast_enabled(model.device.type) or torch.compiler.is_compiling())


class HeadStart(StoppingCriteria):
    """Stops nothing. Criteria see each token before `generate` waits for it, which is the time to start the next step.

    The GPU then works while the host streams the token and prepares that step.
    """

    def __init__(self, forward: "Forward", max_length: int | None) -> None:
        self._forward, self._max_length = forward, max_length

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> Any:
        if input_ids.shape[1] != self._max_length:
            self._forward.start_early(input_ids[:, -1:])
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def _criteria_with_head_start(
    forward: "Forward", generation_config: Any, stopping_criteria: Any, **options: Any
) -> Any:
    model = forward.module
    criteria = model._get_stopping_criteria(generation_config, stopping_criteria, **options)
    appends = generation_config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    if appends and model.device.type in graphs.DEVICE_TYPES:
        # The caller's own criteria may change what the step reads.
        criteria.insert(len(criteria) if stopping_criteria else 0, HeadStart(forward, criteria.max_length))
    return criteria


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
        self._options: dict[str, Any] = {}
        self._graph: graphs.Graph | None = None
        self._started: graphs.Graph | None = None
        self._guesses = True
        self._interrupted = False  # Where single tokens alternate with drafts, a graph would not pay for itself.

    def close(self) -> None:
        if self._started is not None:
            self._started.finish()
        self._started = None
        self._leave()
        if self._lane is not None:
            self._lane.give_back()

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        records = torch.is_grad_enabled() or any(inputs.get(name) for name in _RECORDS)
        is_plain = not (arguments or records) and self._may_skip_modules()
        is_step = is_plain and self._is_step(inputs)
        logits = self._finish_early_step(inputs if is_step else None)
        if logits is None and is_step and self._enter(inputs[CACHE]):
            logits = self._step(inputs)
        if logits is not None:
            return CausalLMOutputWithPast(logits=logits, **{CACHE: inputs[CACHE]})
        if self._context is not None and inputs.get(CACHE) is self._context.cache:
            self._leave()
            self._interrupted = True
        return (self._on_blocks if is_plain and self._on_blocks else self.__wrapped__)(*arguments, **inputs)

    def start_early(self, ids: torch.Tensor) -> None:
        """Runs the step that these tokens should lead to. The cache sees nothing of it until it is asked for."""
        context: Any = self._context
        ready = self._guesses and self._started is None
        if ready and self._graph is not None and context.length < context.end and len(ids) == context.batch:
            context.feed_guess(ids)
            self._refresh_angles()
            self._started = self._graph
            self._started.start()

    def _finish_early_step(self, inputs: dict[str, Any] | None) -> torch.Tensor | None:
        """Its logits, if there is one and it had these inputs."""
        if self._started is None:
            return None
        context: Any = self._context
        self._guesses = inputs is not None and context.guessed(inputs[CACHE], *map(inputs.get, _FED))
        logits, self._started = self._started.finish(), None
        if not self._guesses:
            context.take_back()
            return None
        context.advance()
        return logits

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
        ids, positions, mask, cache = (inputs.get(n) for n in (*_FED, CACHE))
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
        self._leave()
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

    def _leave(self) -> None:
        """Lets go of the buffers, so that each is freed as soon as the cache has moved out of it."""
        self._context, self._graph, self._options = None, None, {}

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
        context.feed(*map(inputs.get, _FED))
        self._refresh_angles()
        if self._device.type in graphs.DEVICE_TYPES and self._key not in self._verdicts:
            logits = self._try_out(inputs)
        else:
            if self._graph is None and not self._interrupted and self._verdicts.get(self._key):
                self._capture()
            if self._graph is not None:
                self._graph.start()
            logits = self._run() if self._graph is None else self._graph.finish()
        if logits is not None:
            self._interrupted = False
            context.advance()
        return logits

    def _refresh_angles(self) -> None:
        if self._plan is not None and self._plan.angles is not None and self._context is not None:
            self._plan.angles.refresh(self._context.positions)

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
        layers = multiplying_layers(self._modules)
        unmarked = [vars(layer) for layer in layers if not layer._captured]
        self._lane = self._lane or graphs.Lane.take(self._device)
        with self._trying(self._key, "its step could not be captured"):
            self._graph = self._lane.capture(self._run)
        for state in unmarked:
            state["_captured"] = False
