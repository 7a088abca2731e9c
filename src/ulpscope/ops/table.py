"""The one table of operations. Each module lists the PyTorch operations that it recognises."""

from ulpscope.ops import batch_norm, elementwise, norms, routes, softmax, sums
from ulpscope.ops.attention import call as attention
from ulpscope.ops.dot import recognition, recurrent
from ulpscope.traces.capture import Table

_MODULES = recognition, elementwise, sums, softmax, norms, batch_norm, attention

TABLE = Table(
    readers={key: reader for module in _MODULES for key, reader in module.READERS.items()},
    openers=recurrent.OPENERS,
    routes=routes.ROUTES | attention.ROUTES,
)
