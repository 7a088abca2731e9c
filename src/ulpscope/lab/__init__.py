"""What scenarios share. The names that nearly every one needs can be imported from here."""

from ulpscope.devices.base import Device
from ulpscope.devices.catalog import cpu_device
from ulpscope.errors import InputError
from ulpscope.lab.draws import default_weights, normal
from ulpscope.lab.parameters import ParameterError
from ulpscope.lab.runs import Measured, Run, measure, measure_all, result_of, worst_gap
from ulpscope.lab.scenario import Fix, Preset, Result, Scenario, metric
from ulpscope.lab.scripts import standalone_script
from ulpscope.lab.sources import measured_on_cpu, on_cpu
from ulpscope.lab.story import Data, Operation, Story
from ulpscope.steps import Progress, Steps
from ulpscope.traces.flags import Flags
from ulpscope.traces.provenance import Labelled, Provenance, Source, weakest
