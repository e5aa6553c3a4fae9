"""Cheap layers that between them have every popular width."""

from itertools import chain, repeat

from ..define.popular import FFN_WIDTHS, WIDTHS


def popular_layers(multiple: int, few: int) -> list[tuple[int, int]]:
    """(inputs, outputs). Each width of a model or of its MLP is some layer's inputs. The narrowest
    layers have the models' widths as outputs, and the rest have `few`."""
    inputs = sorted(width for width in {*WIDTHS, *FFN_WIDTHS} if width % multiple == 0)
    outputs = (width for width in reversed(WIDTHS) if width % multiple == 0)
    return list(zip(inputs, chain(outputs, repeat(few)), strict=False))
