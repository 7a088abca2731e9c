"""The one table of operations. Each module lists the PyTorch operations that it recognises."""

from ulpscope.ops import elementwise, norms, routes, softmax, sums
from ulpscope.ops.attention import call as attention
from ulpscope.ops.dot import recognition, recurrent
from ulpscope.traces.capture import Table

_MODULES = recognition, elementwise, sums, softmax, norms, attention

TABLE = Table(
    readers={key: reader for module in _MODULES for key, reader in module.READERS.items()},
    openers=recurrent.OPENERS,
    routes=routes.ROUTES | attention.ROUTES,
)
