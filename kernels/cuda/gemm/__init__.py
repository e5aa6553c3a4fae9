"""Dense, fp8, int4 and fp4 products, and the quantizer of their activations."""
