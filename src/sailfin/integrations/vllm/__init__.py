"""The vLLM plugin: `vllm serve MODEL --quantization sailfin`."""

import logging

logger = logging.getLogger(__name__)


def register() -> None:
    """vLLM calls this in each of its processes, whatever the model, so it only makes the name known."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from .config import METHOD, SailfinConfig
    except ImportError as error:  # Models that never ask for Sailfin must still start.
        logger.warning("`--quantization sailfin` does not work with this release of vLLM: %s", error)
        return
    register_quantization_config(METHOD)(SailfinConfig)
