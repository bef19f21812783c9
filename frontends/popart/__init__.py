"""PopART's Python API, on poprep's simulator."""

from popart.builder import *
from popart.commgroup import CommGroup as CommGroup
from popart.dataflow import AnchorReturnType as AnchorReturnType
from popart.dataflow import DataFlow as DataFlow
from popart.devices import DeviceInfo as DeviceInfo
from popart.devices import DeviceManager as DeviceManager
from popart.devices import syncPatternFromString as syncPatternFromString
from popart.devices import syncPatternToString as syncPatternToString
from popart.enums import *
from popart.exceptions import *
from popart.locations import TensorLocation as TensorLocation
from popart.locations import TensorLocationSettings as TensorLocationSettings
from popart.logs import Logger as Logger
from popart.logs import getLogger as getLogger
from popart.numerics_report import NumericsReport as NumericsReport
from popart.optimizers import *
from popart.option_groups import AccumulateOuterFragmentSettings as AccumulateOuterFragmentSettings
from popart.option_groups import AutodiffSettings as AutodiffSettings
from popart.option_groups import AutomaticLossScalingSettings as AutomaticLossScalingSettings
from popart.option_groups import BatchSerializationSettings as BatchSerializationSettings
from popart.option_groups import ExecutionPhaseSettings as ExecutionPhaseSettings
from popart.option_groups import ExperimentalSettings as ExperimentalSettings
from popart.option_groups import ReplicatedCollectivesSettings as ReplicatedCollectivesSettings
from popart.options import SessionOptions as SessionOptions
from popart.patterns import Patterns as Patterns
from popart.reserved import *
from popart.session import InferenceSession as InferenceSession
from popart.session import TrainingSession as TrainingSession
from popart.stepio import IStepIO as IStepIO
from popart.stepio import PyStepIO as PyStepIO
from popart.stepio import PyStepIOCallback as PyStepIOCallback
from popart.version import __version__ as __version__
from popart.version import packageHash as packageHash
from popart.version import versionNumber as versionNumber
from popart.version import versionString as versionString
from popart.weights import IWeightsIO as IWeightsIO
from popart.weights import PyWeightsIO as PyWeightsIO
