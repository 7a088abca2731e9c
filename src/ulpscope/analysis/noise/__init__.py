"""A function's noise floor: how far rounding alone can move its result."""

from ulpscope.analysis.noise.procedure import noise
from ulpscope.analysis.noise.result import Noise

__all__ = ["Noise", "noise"]
