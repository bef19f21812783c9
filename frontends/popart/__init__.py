"""PopART's Python API, on poprep's simulator."""

from popart._internal import addons as _addons
from popart.builder import *
from popart.commgroup import CommGroup
from popart.dataflow import AnchorReturnType, DataFlow
from popart.devices import DeviceInfo, DeviceManager, syncPatternFromString, syncPatternToString
from popart.enums import *
from popart.exceptions import *
from popart.locations import TensorLocation, TensorLocationSettings
from popart.logs import Logger, getLogger
from popart.numerics_report import NumericsReport
from popart.optimizers import *
from popart.option_groups import (
    AccumulateOuterFragmentSettings,
    AutodiffSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    ExecutionPhaseSettings,
    ExperimentalSettings,
    ReplicatedCollectivesSettings,
)
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.reserved import *
from popart.session import InferenceSession, TrainingSession
from popart.stepio import IStepIO, PyStepIO, PyStepIOCallback
from popart.version import __version__, packageHash, versionNumber, versionString
from popart.weights import IWeightsIO, PyWeightsIO

# popxl-addons imports this package before it asks for any of its C++ modules.
_addons.install_stand_ins()
