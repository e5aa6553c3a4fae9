"""A report as JUnit XML: one suite for each operation on each GPU."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, indent, tostring

from ..decision import fails
from ..results import Result
from .markup import tag
from .summary import Report, explanation, gpu_of, grouped, provenance


def junit(report: Report) -> str:
    suites = list(_suites(report))
    totals = _totals(suites)
    del totals["skipped"]  # Jenkins' schema allows it only on each suite
    root = tag("testsuites", *suites, name="kernelgate", **totals)
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suites(report: Report) -> Iterator[Element]:
    if report.problems:  # CI must not show green for a run that broke off
        errors = [
            tag("testcase", tag("error", message=problem), classname="kernelgate", name=problem)
            for problem in report.problems
        ]
        yield tag("testsuite", *errors, name="kernelgate", **_totals(errors))
    for document in report.documents:
        facts = [tag("property", name=name, value=value) for name, value in provenance(document)]
        for (op, gpu), cases in grouped(document.cases, lambda c: (c.op, gpu_of(c.device))).items():
            tests = [_test(case, document.settings["strict"]) for case in cases]
            yield tag(
                "testsuite",
                tag("properties", *facts),
                *tests,
                name=f"{op} on {gpu}",
                hostname=document.host,
                **_totals(tests),
            )


def _test(case: Result, strict: bool) -> Element:
    test = tag(
        "testcase",
        classname=".".join(filter(None, [case.op, case.kernel, case.profile])),
        name=case.id,
        time=f"{case.seconds:.3f}",
    )
    if case.status == "known":
        test.append(tag("skipped", message=f"known failure: {case.known_failure}"))
    elif case.verdict == "skip":
        test.append(
            tag(
                "failure" if fails(case, strict) else "skipped", message=f"skipped: {case.lines[0]}"
            )
        )
    elif case.failed:
        kind = "failure" if case.verdict == "fail" else "error"
        test.append(tag(kind, *explanation(case), message=case.lines[0], type=case.verdict))
    return test


def _totals(elements: Sequence[Element]) -> dict[str, str]:
    tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    seconds = sum(float(element.get("time", 0)) for element in elements)
    return {"time": f"{seconds:.3f}"} | {
        total: str(sum(1 for element in elements for _ in element.iter(name)))
        for total, name in tags.items()
    }
