"""The names of dynamic dimensions, followed through the shape arithmetic at which onnx's inference stops."""
