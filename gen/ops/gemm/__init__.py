"""Dense and quantized products, and the quantizer of their activations."""
