"""The trellis-quantized linear layer and its parts."""
