"""Open up the CPU's fused recurrent layers, so that an emulated GPU sees their matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from ulpscope.torch_internals import without_mkldnn

# There, cuDNN's flag for RNNs decides about TF32, and not the flag for matmuls.
IN_RECURRENT_LAYER = ContextVar("in_recurrent_layer", default=False)


@contextmanager
def _unfused() -> Iterator[None]:
    token = IN_RECURRENT_LAYER.set(True)
    try:
        with without_mkldnn():
            yield
    finally:
        IN_RECURRENT_LAYER.reset(token)


OPENERS = dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _unfused)
