"""PopART's Python API, on poprep's simulator."""

import importlib as _importlib
import typing as _typing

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
from popart.optimizers import *
from popart.option_groups import AccumulateOuterFragmentSettings as AccumulateOuterFragmentSettings
from popart.option_groups import AutodiffSettings as AutodiffSettings
from popart.option_groups import AutomaticLossScalingSettings as AutomaticLossScalingSettings
from popart.option_groups import BatchSerializationSettings as BatchSerializationSettings
from popart.option_groups import ExecutionPhaseSettings as ExecutionPhaseSettings
from popart.option_groups import ExperimentalSettings as ExperimentalSettings
from popart.option_groups import ReplicatedCollectivesSettings as ReplicatedCollectivesSettings
from popart.options import SessionOptions as SessionOptions
from popart.reserved import *
from popart.version import __version__ as __version__
from popart.version import packageHash as packageHash
from popart.version import versionNumber as versionNumber
from popart.version import versionString as versionString

if _typing.TYPE_CHECKING:
    from popart._with_onnx import *
else:

    def __dir__() -> list[str]:
        """Load the rest on first use: PopTorch needs none of it, and ONNX takes 20 MB."""
        rest = vars(_importlib.import_module("popart._with_onnx"))
        globals().update({name: x for name, x in rest.items() if name not in globals()})
        return list(globals())

    def __getattr__(name: str) -> _typing.Any:
        if (name == "__all__" or not name.startswith("_")) and name in __dir__():
            return globals()[name]
        raise AttributeError(f"module 'popart' has no attribute {name!r}")
