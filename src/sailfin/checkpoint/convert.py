"""Writing a checkpoint again, in another format or newly quantized. Only a few layers are ever in memory."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..errors import ConversionError, InputError
from ..weight import QuantizedWeight
from .encoding import Encoder, Losses
from .folder import CONFIG, naming, write_json
from .output import copy_side_files, staged_folder
from .progress import Progress, tracked
from .reader import Checkpoint
from .recipe import DenseMatrix, Recipe
from .schemas import KEY, TARGETS, without_settings
from .schemas.base import Target, is_head
from .schemas.eetq import EetqTarget
from .shards import ShardWriter
from .survey import DENSE, must_be_dense, read_checked, survey

logger = logging.getLogger(__name__)
Layers = Mapping[str, Callable[[], QuantizedWeight]]
_WORKERS = 2


@dataclass(frozen=True)
class Written:
    layers: int
    total_bytes: int
    losses: Losses


def find_target(name: str, eetq_arch: int | None = None) -> Target | None:
    """None is `dense`."""
    if name != DENSE and name not in TARGETS:
        raise InputError(f"unknown target {name!r}; the targets are {', '.join([*TARGETS, DENSE])}")
    if eetq_arch is None:
        return TARGETS.get(name)
    if name != "eetq":
        raise InputError(f"only eetq is packed for a GPU generation, and the target is {name}")
    return EetqTarget(eetq_arch)


def convert(
    checkpoint: Checkpoint,
    out: str | os.PathLike[str],
    target: Target | None,
    lossy: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Written:
    if target is not None and not checkpoint:
        raise ConversionError(f"{checkpoint.folder} has no quantized layer to convert; see `sailfin quantize`")
    layers = {module: partial(read_checked, checkpoint, module) for module in checkpoint}
    try:
        written = _write(checkpoint, out, layers, checkpoint.dense_names, target, lossy, overwrite, progress)
    except ConversionError as error:
        exact = ", ".join(survey(checkpoint, progress)["exact_targets"])
        raise ConversionError(f"{error}. Exact targets: {exact}{'' if lossy else '; or try --lossy'}") from error
    if dropped := checkpoint.schema.unapplied or ["activation"] * bool(checkpoint.activation_names):
        logger.warning("%s quantization is dropped: the new folder quantizes only weights", " and ".join(dropped))
    return written


def write_quantized(
    checkpoint: Checkpoint,
    out: str | os.PathLike[str],
    matrices: Mapping[str, DenseMatrix],
    recipe: Recipe,
    target: Target | None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Written:
    """`matrices` are the linear layers of a dense checkpoint, by module."""
    if target is not None:
        recipe = replace(
            recipe, **{key: value for key, value in target.defaults.items() if getattr(recipe, key) is None}
        )
        matrices = {module: matrix for module, matrix in matrices.items() if not must_be_dense(target, module)}
    if not matrices:
        raise ConversionError(f"{checkpoint.folder} has no linear layer to quantize")

    def quantized(module: str) -> QuantizedWeight:
        with naming(module):
            return recipe.apply(*matrices[module].read(checkpoint), matrices[module].is_head)

    used = {name for matrix in matrices.values() if not matrix.is_shared for name in (matrix.weight, matrix.bias)}
    dense = [name for name in checkpoint.dense_names if name not in used]
    layers = {module: partial(quantized, module) for module in matrices}
    return _write(checkpoint, out, layers, dense, target, False, overwrite, progress, same_groups=True)


def _write(
    checkpoint: Checkpoint,
    out: str | os.PathLike[str],
    layers: Layers,
    dense: Sequence[str],
    target: Target | None,
    lossy: bool,
    overwrite: bool,
    progress: Progress | None,
    same_groups: bool = False,
) -> Written:
    inputs = [checkpoint.folder, *{stored.file for stored in checkpoint.tensors.stored.values()}]
    encoder = Encoder(checkpoint, target, lossy)
    # A layer has up to six tensors, and an entry of the header takes about 100 bytes beside its name.
    header_bytes = sum(len(name) + 100 for name in (*list(layers) * 6, *dense))

    with staged_folder(out, overwrite, inputs) as folder:
        if target is not None and target.has_one_group_size and not same_groups:
            with _worked_ahead(encoder.own_group_size, layers) as sizes:
                encoder.share_group_size(sizes)
        with ShardWriter(folder, header_bytes) as shards, _worked_ahead(encoder.encode, layers) as encoded:
            # Layers go first, so that one that does not convert is found early.
            for name in tracked([*layers, *dense], progress):
                if name in layers:
                    shards.add(next(encoded))
                elif name in checkpoint.tensors:
                    shards.copy(name, partial(checkpoint.read_dense, name))
                else:
                    shards.add({name: checkpoint.read_dense(name)})
            shards.finish()
        copy_side_files(checkpoint.folder, folder)

        config = without_settings(checkpoint.config)
        config.pop("transformers_weights", None)
        if any(map(is_head, layers)):
            config = _untied(config)
        if target is not None and encoder.traits:
            left_dense = dict.fromkeys([*checkpoint.dense_layers(dense), *layers])
            traits = {module: encoder.traits[module] for module in layers if module in encoder.traits}
            config[KEY] = target.describe(traits, [name for name in left_dense if name not in traits])
            if target.side_file:
                write_json(folder / target.side_file, config[KEY])
        write_json(folder / CONFIG, config)
    if encoder.widened:
        logger.warning("%d layers have wider codes than before, with the same values", len(encoder.widened))
    return Written(len(layers), shards.total_bytes, encoder.losses)


@contextmanager
def _worked_ahead[T](work: Callable[[str, QuantizedWeight], T], layers: Layers) -> Iterator[Iterator[T]]:
    """The results in order, computed a few ahead on threads that share torch's cores, while the caller writes."""

    def result(module: str) -> T:
        weight = layers[module]()
        with naming(module):
            return work(module, weight)

    def results() -> Iterator[T]:
        pending: deque[Future[T]] = deque()
        for module in layers:
            pending.append(pool.submit(result, module))
            if len(pending) > _WORKERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(_WORKERS, initializer=torch.set_num_threads, initargs=(max(1, threads // _WORKERS),))
    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _untied(config: dict) -> dict:
    nested = {"text_config": _untied(config["text_config"])} if isinstance(config.get("text_config"), dict) else {}
    return config | nested | {"tie_word_embeddings": False}
