"""PopTorch: train or run a PyTorch model on simulated IPU replicas.

    options = poptorch.Options().replicationFactor(8)
    step = poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters()))
    for x, labels in poptorch.DataLoader(options, dataset, batch_size=4):
        loss = step(x, labels)

It needs PyTorch 2.13 or newer: `pip install torch`.
"""

import poprep
import poprep.host.weightless
from poptorch import _impl as _impl
from poptorch import _library as _library
from poptorch import collectives as collectives
from poptorch import enums as enums
from poptorch import ops as ops
from poptorch import optim as optim
from poptorch import options as options
from poptorch import poptorch_core as poptorch_core
from poptorch import profiling as profiling
from poptorch import testing as testing
from poptorch._blocks import module_repr as module_repr
from poptorch._data.background import AsynchronousDataAccessor as AsynchronousDataAccessor
from poptorch._data.loader import DataLoader as DataLoader
from poptorch._executing.devices import ipuHardwareIsAvailable as ipuHardwareIsAvailable
from poptorch._executing.devices import ipuHardwareVersion as ipuHardwareVersion
from poptorch._executing.hooks import registerPostCompileHook as registerPostCompileHook
from poptorch._executing.hooks import registerPreCompileHook as registerPreCompileHook
from poptorch._logging import setLogLevel as setLogLevel
from poptorch._options.strategies import ParallelPhasedExecution as ParallelPhasedExecution
from poptorch._options.strategies import Phase as Phase
from poptorch._options.strategies import PipelinedExecution as PipelinedExecution
from poptorch._options.strategies import SerialPhasedExecution as SerialPhasedExecution
from poptorch._options.strategies import ShardedExecution as ShardedExecution
from poptorch._options.strategies import Stage as Stage
from poptorch._options.text import ConfigFileError as ConfigFileError
from poptorch._poplar_executor import PoplarExecutor as PoplarExecutor
from poptorch._poplar_executor import inferenceModel as inferenceModel
from poptorch._poplar_executor import load as load
from poptorch._poplar_executor import trainingModel as trainingModel
from poptorch._trees import ICustomArgParser as ICustomArgParser
from poptorch._trees import registerCustomArgParser as registerCustomArgParser
from poptorch.enums import AutoStage as AutoStage
from poptorch.enums import CommGroupType as CommGroupType
from poptorch.enums import ConnectionType as ConnectionType
from poptorch.enums import DataLoaderMode as DataLoaderMode
from poptorch.enums import HalfFloatCastingBehavior as HalfFloatCastingBehavior
from poptorch.enums import Liveness as Liveness
from poptorch.enums import MatMulSerializationMode as MatMulSerializationMode
from poptorch.enums import MeanReductionStrategy as MeanReductionStrategy
from poptorch.enums import MultiConvPlanType as MultiConvPlanType
from poptorch.enums import OutputMode as OutputMode
from poptorch.enums import OverlapMode as OverlapMode
from poptorch.enums import ReductionType as ReductionType
from poptorch.enums import SharingStrategy as SharingStrategy
from poptorch.enums import SyncPattern as SyncPattern
from poptorch.enums import VariableRetrievalMode as VariableRetrievalMode
from poptorch.ops import CPU as CPU
from poptorch.ops import Attribute as Attribute
from poptorch.ops import BeginBlock as BeginBlock
from poptorch.ops import Block as Block
from poptorch.ops import BlockFunction as BlockFunction
from poptorch.ops import MultiConv as MultiConv
from poptorch.ops import NameScope as NameScope
from poptorch.ops import cond as cond
from poptorch.ops import ctc_beam_search_decoder as ctc_beam_search_decoder
from poptorch.ops import custom_op as custom_op
from poptorch.ops import dynamic_slice as dynamic_slice
from poptorch.ops import dynamic_update as dynamic_update
from poptorch.ops import for_loop as for_loop
from poptorch.ops import fps as fps
from poptorch.ops import identity_loss as identity_loss
from poptorch.ops import ipu_print_tensor as ipu_print_tensor
from poptorch.ops import isRunningOnIpu as isRunningOnIpu
from poptorch.ops import nearest as nearest
from poptorch.ops import nop as nop
from poptorch.ops import recomputationCheckpoint as recomputationCheckpoint
from poptorch.ops import removeBlocks as removeBlocks
from poptorch.ops import serializedMatMul as serializedMatMul
from poptorch.ops import set_available_memory as set_available_memory
from poptorch.ops import set_overlap_for_input as set_overlap_for_input
from poptorch.ops import set_overlap_for_output as set_overlap_for_output
from poptorch.options import Options as Options
from poptorch.options import TensorLocationSettings as TensorLocationSettings
from poptorch.poptorch_core import Error as Error
from poptorch.poptorch_core import RecoverableError as RecoverableError
from poptorch.poptorch_core import UnrecoverableError as UnrecoverableError
from poptorch.poptorch_core import createPoptorchError as createPoptorchError

__version__ = f"3.4.0+poprep.{poprep.__version__}"

if poprep.host.weightless.is_requested():
    from poptorch import _weightless

    _weightless.leave_parameters_out()
