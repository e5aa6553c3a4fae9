"""What a hunt draws from a space, and the edges that it fits."""

from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.catalog import load_catalog
from kernelgate.consistency import check_roles, check_values
from kernelgate.gen.registry import operations
from kernelgate.run.hunt.held import entry_of
from kernelgate.run.hunt.order import Order
from kernelgate.run.hunt.points import Points
from kernelgate.run.hunt.ranges import ranges_of
from kernelgate.run.hunt.region import among, edges
from kernelgate.space import Dimension, Offer, Space


def drawn(space, number, takes=lambda point: True):
    """As a hunt would draw them, for a kernel that takes these."""
    points, order = Points(space, space.signature.profiles[0], False), Order(space, 0, (1, 1))
    while True:
        for wish, _ in list(islice(order.wishes(), 16)):
            if not (one := points.draw(wish)):
                order.missed(wish)
                continue
            order.learn(wish, one.point, one.cost, one.kinds, takes(one.point))
            yield one
            if not (number := number - 1):
                return


def toy(is_valid=lambda **_: True, **sizes):
    """A space that builds nothing."""

    def offers(values):
        elements = values["a"] * values["b"]
        kinds = "uvw" if is_valid(**values) else ""
        return (Offer(kind, elements, elements, 0, lambda *_: "a case") for kind in kinds)

    dimensions = [Dimension(name, own) for name, own in sizes.items()]
    dimensions.append(Dimension("dtype", choices=["f32", "f16", "bf16"]))
    return Space(operations()["softmax"].signature, dimensions, offers, {})


@pytest.mark.parametrize("op", operations())
def test_every_operation_gives_cases_that_a_file_may_hold(op):
    cases = [one.case for one in drawn(load_catalog().space(op), 4)]
    assert len({case.id for case in cases}) == 4
    for case in cases:
        check_roles(entry_of(case))
        check_values(entry_of(case), case.tiles)


@given(st.integers(1, 300), st.integers(0, 3000), st.sampled_from([1, 2, 8]))
def test_the_ranges_hold_every_size_of_an_axis_and_no_other(first, more, step):
    sizes = range(first * step, (first + more) * step + 1, step)
    assert {n for one in ranges_of(Dimension("n", sizes)) for n in one} == set(sizes)


def test_each_range_meets_each_type_and_kind_before_much_repeats():
    space = toy(a=range(1, 65), b=range(1, 9))
    ranges = ranges_of(space.dimensions[0])
    cells = 9 * (len(ranges) + 8)
    points = [one.point for one in drawn(space, cells * 5 // 4)]
    for sizes in ranges:
        assert len({(p.values["dtype"], p.kind) for p in points if p.values["a"] in sizes}) == 9


def test_multiples_and_ratios_are_found_by_trial():
    def is_valid(a, b, heads, groups, dtype):
        return a % (128 if dtype == "f16" else 1) == 0 and heads % groups == 0

    space = toy(is_valid, a=range(1, 4097), b=range(1, 9), heads=range(1, 65), groups=range(1, 65))
    values = [one.point.values for one in drawn(space, 300)]
    assert all(is_valid(**one) for one in values)
    assert len({one["a"] for one in values if one["dtype"] == "f16"}) > 8
    assert len({(v["heads"], v["groups"]) for v in values if 1 < v["groups"] < v["heads"]}) > 20


def test_draws_move_to_where_the_kernel_takes_them():
    def takes(point):
        return point.values["a"] in (64, 128) and point.values["dtype"] != "f32"

    late = [one.point for one in drawn(toy(a=range(1, 1025), b=range(1, 257)), 1200, takes)][-300:]
    assert sum(map(takes, late)) > 0.7 * len(late)
    assert len({point.values["b"] for point in late if takes(point)}) > 50


@given(st.integers(2, 5000), st.integers(1, 5000), st.data())
def test_the_edges_of_a_range_are_exact(low, more, data):
    high, start = low + more, data.draw(st.integers(low, low + more))
    condition, lowest = edges("rows", start, lambda n: low <= n <= high)
    assert (condition.words, lowest) == (f"{low:,} to {high:,} rows", low)


@pytest.mark.parametrize(
    ("fails", "start", "words"),
    [
        (lambda n: n > 1024, 3000, "n at least 1,025"),
        (lambda n: n < 10, 4, "n at most 9"),
        (lambda n: n == 96, 96, "n 96"),
        (lambda n: n % 8 > 0, 4, "n no multiple of 8"),
        (lambda n: n % 2 > 0, 5, "n odd"),
        (lambda n: n % 64 == 0, 64, "n a multiple of 64"),
        (
            lambda n: n % 32 == 16 and n > 100,
            112,
            "n at least 112 (a multiple of 16 but not of 32)",
        ),
        (lambda n: 256 < n < 900 if n % 128 == 0 else None, 512, "n 384 to 896"),
        (lambda n: n % 8 == 3, 59, "n 3 past a multiple of 8"),
        (lambda n: n % 8 == 3 and 99 < n < 999, 515, "n 107 to 995 (3 past a multiple of 8)"),
        (lambda n: n % 3 == 1, 4, "n 1 past a multiple of 3"),
        (lambda n: n % 32 > 16, 90, "n 17 to 31 past a multiple of 32"),
        (lambda n: n % 64 == 1 and n > 200, 1025, "n at least 257 (1 past a multiple of 64)"),
        (lambda n: n % 128 == 40 if n % 8 == 0 else None, 168, "n 40 past a multiple of 128"),
        (lambda n: n.bit_length() % 2 == 0, 3, "only some sizes of n"),
    ],
)
def test_alignments_are_told_from_ranges(fails, start, words):
    assert edges("n", start, fails)[0].words.partition(", from ")[0] == words


@given(st.sampled_from([4, 8, 16, 32, 64, 128, 256]), st.integers(1, 5000))
def test_a_remainder_is_one_region(period, start):
    condition, _ = edges("n", start, lambda n: (n - start) % period == 0)
    assert all(condition.holds(n) == ((n - start) % period == 0) for n in range(1, 9000))


def test_a_size_that_does_not_matter_to_a_crash_takes_few_probes():
    probes = []
    assert edges("n", 4, lambda n: not probes.append(n), is_dear=True) == (None, 4)
    assert len(probes) < 16


def test_a_size_that_does_not_matter_gets_no_condition():
    assert edges("n", 4, lambda n: n < 99999 or None)[0] is None


def test_an_edge_that_moves_with_the_inputs_is_not_stated():
    assert edges("n", 4, lambda n: n < 1000, is_fickle=lambda n: n < 2000) == (None, 4)


def test_a_domain_of_a_few_usual_sizes_is_found_soon():
    def takes(point):
        return point.values["b"] in (2048, 4096, 8192)

    space = toy(a=range(1, 1 << 20), b=range(1, 1 << 20))
    assert sum(takes(one.point) for one in drawn(space, 200, takes)) > 20


def test_a_fault_that_did_not_come_back_names_no_choice():
    assert among("values", {"tiny": False, "large": None}) is None
    assert among("values", {"tiny": False, "large": True}).words == "values large only"
