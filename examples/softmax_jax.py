"""Softmax in JAX.

gate run vectors/softmax.h5 --impl examples/softmax_jax.py
"""

import jax
import jax.numpy as jnp

import kernelgate


@kernelgate.kernel("softmax", arrays="jax")
@jax.jit
def softmax(x, *, scale=1.0):
    z = x.astype(jnp.float32) * scale
    terms = jnp.exp(z - z.max(axis=-1, keepdims=True))
    return (terms / terms.sum(axis=-1, keepdims=True)).astype(x.dtype)
