"""The expert layer, over the products of gemm/, and its gated activation."""
