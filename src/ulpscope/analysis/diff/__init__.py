"""Any two runs, layer by layer: `trace` keeps one, and `diff` compares two."""

from ulpscope.analysis.diff.procedure import diff
from ulpscope.analysis.runs.tracing import trace

__all__ = ["diff", "trace"]
