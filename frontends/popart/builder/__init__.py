"""Building and editing ONNX models."""

from popart.builder.builder import Builder
from popart.builder.debug import DebugContext, DebugInfo, SourceLocation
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
from popart.builder.settings import InputSettings, InputShapeInfo, VariableSettings
from popart.tensorinfo import TensorInfo, getTensorInfo

__all__ = [
    "AiGraphcoreOpset1",
    "AiOnnxOpset6",
    "AiOnnxOpset7",
    "AiOnnxOpset8",
    "AiOnnxOpset9",
    "AiOnnxOpset10",
    "AiOnnxOpset11",
    "Builder",
    "DebugContext",
    "DebugInfo",
    "InputSettings",
    "InputShapeInfo",
    "SourceLocation",
    "TensorInfo",
    "VariableSettings",
    "defaultAiGraphcoreOpset",
    "defaultAiOnnxMlOpset",
    "defaultAiOnnxOpset",
    "getTensorInfo",
]
