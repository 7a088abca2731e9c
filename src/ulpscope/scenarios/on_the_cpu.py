"""The label for a lesson whose arithmetic needs no GPU."""

from ulpscope.devices.catalog import cpu_device
from ulpscope.devices.provenance import Provenance, Source


def measured_on_cpu() -> Provenance:
    return Provenance(Source.MEASURED, cpu_device().name)
