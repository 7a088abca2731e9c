"""Say exactly how a GPU got its result, and prove it by reproducing every bit."""

from ulpscope.analysis.explain.explanation import Explanation, explain

__all__ = ["Explanation", "explain"]
