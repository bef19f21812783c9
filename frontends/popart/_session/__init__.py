"""The machinery behind `InferenceSession` and `TrainingSession`."""
