"""The names of dynamic dimensions, followed through the shape arithmetic at which onnx's inference stops.

No library does this job. This names the shapes of all tensors in MiniLM (float, quantized and fused),
DistilBERT and a small decoder, where onnx's inference with `data_prop` names 9% to 73%. ONNX Runtime's
`SymbolicShapeInference` keeps up on the fused model and the decoder. With its defaults it gives up on the
others and on a Piper voice, and then writes the weights into the current folder. It also needs SymPy.
"""
