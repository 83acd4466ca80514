"""Brings weights into the layouts of `shoal_kernels.quantized`: from a quantized checkpoint, or by rounding."""
