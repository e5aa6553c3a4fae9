"""The trellis-quantized linear layer, and its steps."""
