"""The one table of operations. Each module lists the PyTorch operations that it recognises."""

from ulpscope.ops import reduce, routes
from ulpscope.ops.dot import recognition, recurrent
from ulpscope.traces.capture import Table

TABLE = Table(
    readers={**recognition.READERS, **reduce.READERS},
    openers=recurrent.OPENERS,
    routes=routes.ROUTES,
)
