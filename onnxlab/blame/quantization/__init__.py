"""Where a quantized layer's error comes from."""
