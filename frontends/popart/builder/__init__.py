"""Building and editing ONNX models."""

from popart.builder.builder import Builder as Builder
