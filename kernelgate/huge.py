"""The sizes of the huge batches, and which of them a case can reach at a bearable cost."""

import math

from kernelgate.batch import Batch
from kernelgate.tiled import Shape

PAST_65535_ROWS, PAST_8192_ROWS = "past-65535-rows", "past-8192-rows"
PAST_2_31, FAR_POOL = "past-2^31-elements", "pool-past-2^31-elements"

MANY_ELEMENTS = (1 << 31) + (1 << 22)
_MOST_ROWS = 1 << 25  # narrower rows than this leaves would overflow a count of rows, not an index
_MOST_BYTES = 36 << 30  # four tensors of 2^31 floats, and a little more
_MOST_POOL_BYTES = 1 << 30  # of the pools' tiles, which the host must copy
# A cache may have any number of pages, but a right kernel may count on a model's number of experts.
_MOST_PLACES = {"expert": 512}

# The most bytes of a batch of many rows, and its most work (see Batch.member_work).
Budget = tuple[int, int]
ON_GPU: Budget = (1 << 28, 1 << 38)
ON_CPU: Budget = (1 << 24, 1 << 29)
MARKED_ON_CPU: Budget = (72 << 20, 1 << 30)  # 66,000 rows of 128 floats, in and out


def many_rows(batch: Batch, budget: Budget) -> tuple[str, int] | None:
    """The guard and the number of members of the largest such batch within the budget."""
    most_bytes, most_work = budget
    for guard, members in (
        (PAST_65535_ROWS, 66_000),
        (PAST_65535_ROWS, math.ceil(66_000 / batch.member_rows)),
        (PAST_8192_ROWS, math.ceil(8_300 / batch.member_rows)),
    ):
        fits = (
            members * batch.member_bytes <= most_bytes and members * batch.member_work <= most_work
        )
        if fits or members <= batch.size:
            return guard, members
    return None


def many_elements(batch: Batch) -> int | None:
    """The members that take the largest tensor past 2^31 elements; None if they cost too much."""
    members = int(MANY_ELEMENTS // batch.member_elements) + 1
    costs = (
        (batch.member_rows, _MOST_ROWS),
        (batch.member_bytes, _MOST_BYTES),
        (batch.member_work, ON_GPU[1]),
    )
    return members if all(members * cost <= most for cost, most in costs) else None


def padded_places(places: int) -> int:
    """A pool's copies have an odd length, so that an offset which wraps finds other values."""
    return places + 1 + places % 2


def pool_tile(batch: Batch, name: str) -> Shape:
    """What the host holds of a pool: every place, and of a state every element."""
    layout, axis = batch.tensors[name], batch.pools[name]
    tile = layout.shape if name in batch.outputs else layout.tile
    return (*tile[:axis], layout.shape[axis], *tile[axis + 1 :])


def pool_copies(batch: Batch) -> int | None:
    """How many take the large pools past 2^31 elements; None if a pool cannot grow so far."""
    sizes, places = {}, {}
    for name, axis in batch.pools.items():
        shape = batch.tensors[name].shape
        places[name] = padded_places(shape[axis])
        sizes[name] = math.prod(shape) // max(shape[axis], 1) * places[name]
    smallest = min(size for size in sizes.values() if 2 * size >= max(sizes.values()))
    tiles = (math.prod(pool_tile(batch, n)) * batch.tensors[n].dtype.itemsize for n in sizes)
    if not smallest or sum(tiles) > _MOST_POOL_BYTES:
        return None
    copies = MANY_ELEMENTS // smallest + 2
    nouns = {name: batch.roles[name].axes[axis] for name, axis in batch.pools.items()}
    fits = all(copies * places[n] <= _MOST_PLACES.get(nouns[n], math.inf) for n in places)
    return copies if fits else None


def shows_wrap(batch: Batch) -> bool:
    """If the repeats' length divided 2^32, an index that wraps would find the right values."""
    return batch.period > 1 and round(batch.period * batch.member_elements).bit_count() > 1
