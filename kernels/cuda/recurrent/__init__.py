"""The gated delta rule and the causal convolution."""
