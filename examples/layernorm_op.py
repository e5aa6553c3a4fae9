"""An operation of your own: a NumPy formula with named axes.

gate gen --ops examples/layernorm_op.py -o mine
gate run mine/layernorm.h5 --impl examples/layernorm_torch.py
"""

import numpy as np

from kernelgate.gen import may_round, operation


@operation(x="rows n", weight="n", bias="n", y="rows n")
def layernorm(x, weight, bias, *, eps=1e-5):
    c = x - x.mean(axis=-1, keepdims=True)
    return may_round(c / np.sqrt((c * c).mean(axis=-1, keepdims=True) + eps)) * weight + bias
