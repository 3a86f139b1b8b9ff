"""Keeps cuDNN's attention out of inference.

torch prefers it on recent GPUs, but it builds a plan for each new sequence length. In generation every token brings
one, and a plan takes longer than the token. The switch is global, so it is off only while such a model runs.
"""

import threading
from typing import Any

import torch

_lock = threading.Lock()
_holders: set[int] = set()  # the threads that are keeping it off


def avoid_cudnn_attention(model: torch.nn.Module) -> None:
    model.register_forward_pre_hook(_switch_off)
    model.register_forward_hook(_restore, always_call=True)


def _switch_off(model: torch.nn.Module, *_: Any) -> None:
    if model.training or torch.compiler.is_compiling():
        return
    with _lock:
        if _holders or torch.backends.cuda.cudnn_sdp_enabled():
            _holders.add(threading.get_ident())
            torch.backends.cuda.enable_cudnn_sdp(False)


def _restore(*_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    with _lock:
        if _holders == {threading.get_ident()}:
            torch.backends.cuda.enable_cudnn_sdp(True)
        _holders.discard(threading.get_ident())
