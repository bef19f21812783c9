"""PopART's Python API, on poprep's simulator."""

from popart._internal import addons as _addons
from popart.builder.builder import Builder as Builder
from popart.builder.debug import DebugContext as DebugContext
from popart.builder.debug import DebugInfo as DebugInfo
from popart.builder.debug import SourceLocation as SourceLocation
from popart.builder.debug import closePoplarDebugInfo as closePoplarDebugInfo
from popart.builder.debug import initializePoplarDebugInfo as initializePoplarDebugInfo
from popart.builder.graphcore import AiGraphcoreOpset1 as AiGraphcoreOpset1
from popart.builder.opsets import AiOnnxOpset6 as AiOnnxOpset6
from popart.builder.opsets import AiOnnxOpset7 as AiOnnxOpset7
from popart.builder.opsets import AiOnnxOpset8 as AiOnnxOpset8
from popart.builder.opsets import AiOnnxOpset9 as AiOnnxOpset9
from popart.builder.opsets import AiOnnxOpset10 as AiOnnxOpset10
from popart.builder.opsets import AiOnnxOpset11 as AiOnnxOpset11
from popart.builder.opsets import defaultAiGraphcoreOpset as defaultAiGraphcoreOpset
from popart.builder.opsets import defaultAiOnnxMlOpset as defaultAiOnnxMlOpset
from popart.builder.opsets import defaultAiOnnxOpset as defaultAiOnnxOpset
from popart.builder.scopes import AttributeContextManager as AttributeContextManager
from popart.builder.scopes import KeyValueContextManager as KeyValueContextManager
from popart.builder.scopes import NameContextManager as NameContextManager
from popart.builder.supported import OpDefinition as OpDefinition
from popart.builder.supported import OperatorIdentifier as OperatorIdentifier
from popart.builder.supported import getSupportedOperations as getSupportedOperations
from popart.builder.supported import getSupportedOperationsDefinition as getSupportedOperationsDefinition
from popart.builder.supported import getUnsupportedOperations as getUnsupportedOperations
from popart.builder.tensor_settings import InputSettings as InputSettings
from popart.builder.tensor_settings import InputShapeInfo as InputShapeInfo
from popart.builder.tensor_settings import VariableSettings as VariableSettings
from popart.builder.transformer import GraphTransformer as GraphTransformer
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
from popart.tensorinfo import TensorInfo as TensorInfo
from popart.tensorinfo import getTensorInfo as getTensorInfo
from popart.version import __version__ as __version__
from popart.version import packageHash as packageHash
from popart.version import versionNumber as versionNumber
from popart.version import versionString as versionString
from popart.weights import IWeightsIO as IWeightsIO
from popart.weights import PyWeightsIO as PyWeightsIO

# popxl-addons imports this package before it asks for any of its C++ modules.
_addons.install_stand_ins()
