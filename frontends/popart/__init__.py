"""PopART's Python API, on poprep's simulator."""

from ipusim.errors import popart_exception, popart_internal_exception, popart_runtime_error
from popart.builder import *
from popart.dataflow import AnchorReturnType, DataFlow
from popart.devices import DeviceInfo, DeviceManager
from popart.enums import *
from popart.optimizers import *
from popart.options import SessionOptions, TensorLocation, TensorLocationSettings
from popart.session import InferenceSession, TrainingSession
from popart.stepio import PyStepIO, PyWeightsIO
