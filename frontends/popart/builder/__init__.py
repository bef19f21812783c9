"""Building and editing ONNX models."""

from popart.builder.builder import Builder
from popart.builder.debug import (
    DebugContext,
    DebugInfo,
    SourceLocation,
    closePoplarDebugInfo,
    initializePoplarDebugInfo,
)
from popart.builder.graphcore import AiGraphcoreOpset1
from popart.builder.opsets import (
    AiOnnxOpset6,
    AiOnnxOpset7,
    AiOnnxOpset8,
    AiOnnxOpset9,
    AiOnnxOpset10,
    AiOnnxOpset11,
    defaultAiGraphcoreOpset,
    defaultAiOnnxMlOpset,
    defaultAiOnnxOpset,
)
from popart.builder.scopes import AttributeContextManager, KeyValueContextManager, NameContextManager
from popart.builder.supported import (
    OpDefinition,
    OperatorIdentifier,
    getSupportedOperations,
    getSupportedOperationsDefinition,
    getUnsupportedOperations,
)
from popart.builder.tensor_settings import InputSettings, InputShapeInfo, VariableSettings
from popart.builder.transformer import GraphTransformer
from popart.tensorinfo import TensorInfo, getTensorInfo

__all__ = [
    "AiGraphcoreOpset1",
    "AiOnnxOpset6",
    "AiOnnxOpset7",
    "AiOnnxOpset8",
    "AiOnnxOpset9",
    "AiOnnxOpset10",
    "AiOnnxOpset11",
    "AttributeContextManager",
    "Builder",
    "DebugContext",
    "DebugInfo",
    "GraphTransformer",
    "InputSettings",
    "InputShapeInfo",
    "KeyValueContextManager",
    "NameContextManager",
    "OpDefinition",
    "OperatorIdentifier",
    "SourceLocation",
    "TensorInfo",
    "VariableSettings",
    "closePoplarDebugInfo",
    "defaultAiGraphcoreOpset",
    "defaultAiOnnxMlOpset",
    "defaultAiOnnxOpset",
    "getSupportedOperations",
    "getSupportedOperationsDefinition",
    "getTensorInfo",
    "getUnsupportedOperations",
    "initializePoplarDebugInfo",
]
