"""ONNX models to Graphs."""
