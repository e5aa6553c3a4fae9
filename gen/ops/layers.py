"""What the cases of every product share: popular layers, and activations that keep sums short.

A long sum hides one wrong weight. These activations give [rows, terms] in which it cannot hide.
"""

from itertools import chain, repeat

import numpy as np

from ..define.draws import Draws
from ..define.popular import FFN_WIDTHS, WIDTHS

Shape2 = tuple[int, int]


def popular_layers(multiple: int, few: int) -> list[tuple[int, int]]:
    """(inputs, outputs). Each width of a model or of its MLP is some layer's inputs. The narrowest
    layers have the models' widths as outputs, and the rest have `few`."""
    inputs = sorted(width for width in {*WIDTHS, *FFN_WIDTHS} if width % multiple == 0)
    outputs = (width for width in reversed(WIDTHS) if width % multiple == 0)
    return list(zip(inputs, chain(outputs, repeat(few)), strict=False))


def normal(draw: Draws, shape: Shape2) -> np.ndarray:
    return draw.normal("x", shape)


def hot_places(draw: Draws, shape: Shape2) -> np.ndarray:
    """One term for each row. None comes twice before all have come."""
    return np.resize(draw.permutation("hot", shape[1]), shape[0])


def one_hot(draw: Draws, shape: Shape2) -> np.ndarray:
    """Each row reads out one weight of every output."""
    return draw.uniform("x", shape, 1, 2) * (
        np.arange(shape[1]) == hot_places(draw, shape)[:, None]
    )


def bands(shape: Shape2, width: int) -> np.ndarray:
    """A mask in which each `width` terms are live in one row only."""
    return np.arange(shape[1]) // width % shape[0] == np.arange(shape[0])[:, None]


def scattered(draw: Draws, shape: Shape2, count: int) -> np.ndarray:
    """A mask of both ends of each row, and about `count` terms. The rows share out each stretch."""
    rows, terms = shape
    stretch = max(terms // count, 1)
    starts = np.arange(0, terms, stretch)
    turns = draw.integers("turn", len(starts), 0, stretch - 1)
    within = (turns + np.arange(rows)[:, None] * (stretch // rows | 1)) % stretch
    mask = np.zeros(shape, bool)
    np.put_along_axis(mask, np.minimum(starts + within, terms - 1), True, axis=1)
    mask[:, [0, -1]] = True
    return mask


def with_outliers(draw: Draws, shape: Shape2) -> np.ndarray:
    """One in 200 is 100 times the rest."""
    return normal(draw, shape) * np.where(draw.integers("outlier", shape, 0, 199), 1, 100)
