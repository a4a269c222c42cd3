"""A whole sampler as one ONNX model. These modules need the `onnx` extra."""
