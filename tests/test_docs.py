"""The docs name what the definitions do."""

import re
from pathlib import Path

import pytest

from kernelgate.gen.registry import operations

ROOT = Path(__file__).parent.parent


def tables(text, title):
    """The rows of each table whose first column has this title, as cells."""
    for table in re.findall(rf"(?m)^\| {title} \|.*\n\|[- |]+\n((?:\|.*\n)+)", text):
        yield [[cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines()]


def quoted(cell):
    return set(re.findall(r"`(\w+)`", cell))


@pytest.mark.parametrize("op", operations())
def test_an_operations_table_of_names_is_its_signature(op):
    operation = operations()[op]
    signature, text = operation.signature, (ROOT / "docs" / f"{operation.family}.md").read_text()
    defined = [
        set(operation.inputs),
        set(operation.usual) | set(signature.params),
        set(signature.outputs),
    ]
    listed = [
        [quoted(cell) for cell in row[-4:-1]]
        for table in tables(text, "Operation")
        for row in table
        if row[0] == f"`{op}`"
    ] or [
        [
            {row[0].strip("`") for row in table if row[1] == kind}
            for kind in ("input", "parameter", "output")
        ]
        for table in tables(text, "Name")
    ]
    assert defined in listed
    assert set(signature.profiles) <= quoted(text)


def test_every_link_between_pages_leads_somewhere():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (p, m) for p in pages for m in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", p.read_text())
    ]
    assert len(links) > 50
    for page, (name, anchor) in links:
        target = page.parent / name if name else page
        assert target.exists(), f"{page.name}: {name}"
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in slugs, f"{page.name}: {name}#{anchor}"
