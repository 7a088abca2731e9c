"""Two outputs: is the gap between them rounding, or a bug?"""

from ulpscope.analysis.compare.comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
