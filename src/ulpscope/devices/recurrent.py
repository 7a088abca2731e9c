"""Open up the CPU's fused layers, so that an emulated GPU sees their matrix products."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class Unfused(TorchFunctionMode):
    """Any function mode also turns off the fused fast path of attention and transformer layers."""

    in_recurrent_layer = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func not in _RECURRENT:
            return func(*args, **(kwargs or {}))
        was_enabled = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        self.in_recurrent_layer = True
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.in_recurrent_layer = False
            torch._C._set_mkldnn_enabled(was_enabled)
