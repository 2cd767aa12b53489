"""The expressions as an ONNX graph."""
