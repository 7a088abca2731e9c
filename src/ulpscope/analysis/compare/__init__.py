"""Two outputs: is the gap between them rounding, or a bug?"""

from ulpscope.analysis.compare.procedure import compare
from ulpscope.analysis.compare.result import Comparison

__all__ = ["Comparison", "compare"]
