"""A whole model: which layer makes the CPU and the device differ, and what closes the gap?"""

from ulpscope.analysis.diagnose.procedure import diagnose
from ulpscope.analysis.diagnose.result import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
