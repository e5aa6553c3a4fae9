"""The CUDA router's rarer ways to its winners, which are exact where logits alone decide."""

from itertools import product

import numpy as np
import pytest

pytestmark = pytest.mark.gpu


def assert_sorts(logits, k):
    import cupy

    from kernelgate.kernels.cuda.router.router import router

    ids, weights = cupy.empty((len(logits), k), np.int32), cupy.empty((len(logits), k), np.float32)
    router(cupy.asarray(logits), ids, weights, k=k)
    want = np.argsort(-logits, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(ids.get(), want)
    scores = np.exp(np.take_along_axis(logits, want, 1).astype(float))
    np.testing.assert_allclose(weights.get(), scores / scores.sum(1, keepdims=True), rtol=1e-5)


def test_logits_that_differ_only_in_the_bits_that_a_ticket_loses():
    rng = np.random.default_rng(0)
    for tokens, (experts, k) in product((100, 10_000), [(8, 2), (60, 4), (128, 8), (512, 10)]):
        levels = rng.integers(1, 2 * experts, (tokens, 1))  # from one for all to hardly any shared
        coarse = (rng.integers(0, levels, (tokens, experts)) / 256 - 1).astype(np.float32)
        assert_sorts(coarse * (1 + rng.integers(0, 8, coarse.shape) * 2.0**-23).astype("f"), k)


def test_one_lane_with_many_of_the_winners():
    logits = np.random.default_rng(0).normal(size=(17, 512)).astype(np.float32)
    of_a_lane = np.arange(512).reshape(4, 32, 4)[:, 5].ravel()
    for count, row in enumerate(logits):
        row[of_a_lane[:count]] += 8
    assert_sorts(logits, 10)
