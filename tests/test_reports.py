"""Shards, `gate report`, JUnit XML and the web page."""

import base64
import html
import json
import os
import shutil
import subprocess
import xml.etree.ElementTree as ET
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import GATE, cases
from hypothesis import given
from hypothesis import strategies as st

from kernelgate import GateError
from kernelgate.error_map import error_map
from kernelgate.reader import VectorFile
from kernelgate.roles import Role
from kernelgate.run.commands import parse_run
from kernelgate.run.report.document import read_document
from kernelgate.run.report.junit import junit
from kernelgate.run.report.merge import merge
from kernelgate.run.shards import cost, shard_of
from kernelgate.terminal import printable
from kernelgate.writer import write_vectors

SOME = ("softmax/f32/tails/3x*", "cast_e4m3/ties/*", "cast_e4m3/subnormal/*")
HOSTILE = "</pre><script>document.title='run'</script><img src=x>]]>&amp;\"\x1b[2J\0\n\u202e\ud800"


@pytest.fixture(scope="module")
def shards(vectors, tmp_path_factory):
    """The result files of four shards."""
    folder = tmp_path_factory.mktemp("shards")
    for index in range(1, 5):
        options = ["--impl", "cpu", "--shard", f"{index}/4", "--json", folder / f"{index}.json"]
        subprocess.run([*GATE, "run", vectors(*SOME), *options], check=True, capture_output=True)
    return sorted(folder.iterdir())


@pytest.fixture
def documents(shards):
    return [read_document(path) for path in shards]


def on(gpu, documents, **changes):
    device = f"{gpu} (sm_90), CUDA driver 13.0"
    changes["devices"] = [device]
    return [
        replace(one, cases=[replace(case, device=device) for case in one.cases], **changes)
        for one in documents
    ]


def test_four_shards_merge_to_the_verdicts_of_one_run(gate, vectors, shards, documents):
    whole = gate("run", vectors(*SOME), "--impl", "cpu").cases
    merged = [(case.id, case.verdict, case.used) for case in merge(documents).cases]
    assert sorted(merged) == sorted((case["id"], case["verdict"], case["used"]) for case in whole)
    ran = gate("report", *shards)
    assert ran.status == 0
    assert [line.split()[0] for line in ran.out.splitlines()[1:3]] == ["cast_e4m3", "softmax"]
    assert ran.out.endswith(f"PASS: {len(whole)} passed\n")


def test_three_of_four_name_the_missing_one(gate, shards, tmp_path):
    ran = gate("report", *shards[:2], shards[3], "--junit", "r.xml", "--html", "r.html")
    assert ran.status == 2
    assert "shard 3/4 is missing" in ran.out and "PASS" not in ran.out
    assert "shard 3/4 is missing" in ET.parse(tmp_path / "r.xml").find(".//error").get("message")
    assert "<h1>INCOMPLETE</h1>" in (tmp_path / "r.html").read_text()


def all_skipped(one):
    return replace(one, cases=[replace(c, verdict="skip", lines=["no"]) for c in one.cases])


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda d: [*d, *d], "repeats"),
        (lambda d: [*d, replace(d[1], host="other")], "shard 2/4 is duplicated"),
        (lambda d: [*d[:3], replace(d[0], host="other")], "shard 4/4 is missing"),
        (lambda d: [*d[:3], replace(d[3], complete=False)], "(shard 4/4) is incomplete"),
        (lambda d: [*d[:3], replace(d[3], shard=[4, 5])], "the number of shards"),
        (lambda d: [*on("A", d), *on("B", d[1:])], "B: shard 1/4 is missing"),
        (lambda d: [*on("A", d), *on("B", map(all_skipped, d))], "no case passed"),
    ],
)
def test_what_does_not_add_up_is_no_pass(documents, spoil, problem):
    report = merge(spoil(documents))
    assert report.exit_status == 2
    assert any(problem in line for line in report.problems), report.problems


def test_shards_may_be_spread_over_gpus_or_repeated_on_each(documents):
    spread = merge(on("A", documents[:1]) + on("B", documents[1:]))
    assert spread.exit_status == 0 and "none ran every case" in spread.notes[0]
    fleet = merge(on("A", documents) + on("B", documents) + on("B", documents, host="other"))
    columns, rows = fleet.table()
    assert (fleet.exit_status, columns) == (0, ["A", "B"])
    casts = len(cases(*SOME[1:]))
    assert [len(cell) for cell in rows["cast_e4m3"]] == [casts, 2 * casts]


@pytest.mark.parametrize(
    ("seed", "options", "difference"),
    [(1, [], "vectors"), (0, ["-k", "softmax/*"], "cases"), (0, ["--strict"], "settings")],
)
def test_a_shard_of_another_run_is_no_pass(gate, shards, tmp_path, seed, options, difference):
    write_vectors(tmp_path / "other.h5", cases(*SOME, seed=seed), {"seed": seed})
    assert gate("run", "other.h5", "--impl", "cpu", "--shard", "4/4", *options).status == 0
    ran = gate("report", *shards[:3], (tmp_path / "results.json").rename(tmp_path / "4.json"))
    assert ran.status == 2
    assert difference in ran.out.partition("not shards of one run: they differ in")[2]


def test_another_hosts_last_bits_and_paths_are_the_same_vectors(gate, shards, tmp_path):
    def nudged(case):
        rules = {
            profile: [
                replace(r, want=np.nextafter(r.want, 2 * r.want)) if r.kind == "bounded" else r
                for r in rules
            ]
            for profile, rules in case.rules.items()
        }
        return replace(case, rules=rules)

    write_vectors(tmp_path / "there.h5", map(nudged, cases(*SOME)[::-1]), {"seed": 0})
    gate("run", "there.h5", "--impl", "cpu", "--shard", "4/4")
    ran = gate("report", *shards[:3], (tmp_path / "results.json").rename(tmp_path / "4.json"))
    assert ran.status == 0 and "equal inputs but other bytes" in ran.out


def test_an_edited_kernel_and_a_stopped_run(gate, impl, vectors, tmp_path):
    for index, body in (1, "raise ValueError('no')"), (2, "raise ValueError('yet')"):
        mine = impl(f"@kernelgate.kernel('softmax')\ndef softmax(x): {body}")
        gate("run", vectors(*SOME), "--impl", mine, "--shard", f"{index}/2", "-x")
        (tmp_path / "results.json").rename(tmp_path / f"{index}.json")
    ran = gate("report", "1.json", "2.json")
    assert ran.status == 1
    assert "1.json (shard 1/2) is incomplete" in ran.out and "they differ in kernels" in ran.out


def test_a_run_that_breaks_off_leaves_no_earlier_pass(gate, shards, tmp_path):
    old = shutil.copy(shards[3], tmp_path)
    reports = ["--json", old, "--junit", "r.xml", "--html", "r.html", "--shard", "4/4"]
    assert gate("run", "missing.h5", "--impl", "cpu", *reports).status == 2
    assert ET.parse(tmp_path / "r.xml").getroot().get("errors") == "1"
    assert "<h1>INCOMPLETE</h1>" in (tmp_path / "r.html").read_text()
    ran = gate("report", *shards[:3], old)
    assert ran.status == 2 and "(shard 4/4) is incomplete" in ran.out


@given(st.data())
def test_a_damaged_result_is_refused_or_unchanged(shards, data):
    text, path = bytearray(shards[0].read_bytes()), shards[0].with_name("damaged")
    text[data.draw(st.integers(0, len(text) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(text[: data.draw(st.none() | st.integers(0, len(text)))])
    try:
        assert read_document(path) == read_document(shards[0])
    except GateError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_may_be_saved_again(shards, tmp_path, encoding):
    text = json.dumps(json.loads(shards[0].read_text()), indent=4, sort_keys=True)
    (tmp_path / "again").write_text(text, encoding, newline="\r\n")
    assert read_document(tmp_path / "again") == read_document(shards[0])


def test_bad_arguments(gate, vectors, shards, tmp_path):
    for shard in "0/4", "5/4", "1", "1/0", "a/b":
        with pytest.raises(GateError, match="from 1 to N"):
            parse_run(["some.h5", "--shard", shard])
    assert gate("run", vectors(*SOME), "--impl", "cpu", "--shard", "1/999").refused("has only")
    assert gate("report", "--html", *shards).refused("would overwrite")
    (tmp_path / "list.json").write_text("[]")
    assert gate("report", "list.json", "--junit", "r.xml").refused("not a result")
    assert ET.parse(tmp_path / "r.xml").getroot().get("errors") == "1"


@given(st.integers(1, 12), st.randoms())
def test_shards_are_even_and_share_out_every_case_in_any_order(vectors, total, random):
    with VectorFile(vectors("cast_e4m3/*", "rmsnorm/f32/tails/*")) as file:
        tasks = [SimpleNamespace(vectors=file, entry=e, kernel_index=0) for e in file.entries]
    parts = [shard_of(random.sample(tasks, len(tasks)), (i + 1, total)) for i in range(total)]
    assert sorted(t.entry.id for part in parts for t in part) == sorted(t.entry.id for t in tasks)
    loads = [sum(map(cost, part)) for part in parts]
    assert max(loads) - min(loads) <= min(map(cost, max(parts, key=lambda p: sum(map(cost, p)))))


def test_a_result_says_what_it_ran_on(gate, vectors, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 580.65.06; echo 580.65.06")
    (tmp_path / "nvidia-smi").chmod(0o755)
    gate("run", vectors(*SOME), "--impl", "cpu", env=os.environ | {"PATH": str(tmp_path)})
    record = json.loads((tmp_path / "results.json").read_text())
    assert record["versions"]["NVIDIA driver"] == "580.65.06"
    with VectorFile(vectors(*SOME)) as file:
        assert [one["manifest_sha256"] for one in record["vectors"]] == [file.sha256]
    assert record["versions"]["numpy"] == np.__version__
    case = record["cases"][0]
    assert "NumPy" in case["device"] and case["kernel"] and "canaries" in case["guards"]


@given(st.lists(st.integers(1, 150), min_size=1, max_size=3), st.randoms())
def test_one_wrong_element_shows_where_it_lies(shape, random):
    wrong = np.zeros(shape, bool)
    wrong.flat[place := random.randrange(wrong.size)] = True
    cells = np.array([list(map(int, row)) for row in error_map("y", shape, [], wrong)["cells"]])
    (found,) = np.argwhere(cells)
    middle = (np.array(divmod(place, shape[-1])) + 0.5) / (wrong.size // shape[-1], shape[-1])
    assert (abs(found + 0.5 - middle * cells.shape) <= 1.5).all()
    assert set("".join(error_map("y", shape, [], wrong | True)["cells"])) == {"9"}


def test_junit_tells_the_verdicts_apart(documents):
    first = replace(documents[0].cases[0], lines=["why"])
    verdicts = "pass", "fail", "error", "crash", "timeout", "skip"
    results = [replace(first, verdict=verdict) for verdict in verdicts]
    results.append(replace(first, verdict="fail", known_failure="upstream"))
    for strict, totals in (False, ["7", "1", "3", "2"]), (True, ["7", "2", "3", "1"]):
        one = replace(documents[0], shard=[1, 1], cases=results, settings={"strict": strict})
        root = ET.fromstring(junit(merge([one])))
        assert [root[0].get(key) for key in ("tests", "failures", "errors", "skipped")] == totals
        # All that Jenkins' junit-10.xsd allows there.
        assert root.attrib.keys() == {"name", "time", "tests", "failures", "errors"}


@pytest.fixture
def hostile(gate, impl, tmp_path):
    """A run with markup in a case's id, a tensor's name and a kernel's error."""
    right, wrong, raises = cases("softmax/f32/low/5x33") * 3
    wrong = replace(
        wrong,
        id=f"softmax/{HOSTILE}",
        signature=replace(wrong.signature, name="renamed", outputs=[HOSTILE]),
        outputs={HOSTILE: wrong.outputs["y"]},
        roles={"x": Role("weight"), HOSTILE: Role("activation", ("row", HOSTILE))},
        rules={p: [replace(r, output=HOSTILE) for r in rs] for p, rs in wrong.rules.items()},
    )
    raises = replace(raises, id="raises", signature=replace(raises.signature, name="raises"))
    write_vectors(tmp_path / "<b>.h5", [right, wrong, raises], {"seed": 0})
    mine = impl(f"""
        @kernelgate.kernel("softmax")
        def right(x):
            powers = np.exp(x - x.max(1, keepdims=True).astype(float))
            return (powers / powers.sum(1, keepdims=True)).astype(x.dtype)

        @kernelgate.kernel("renamed")
        def last_row_is_wrong(x):
            return right(x) + (np.arange(5) == 4).astype(x.dtype)[:, None]

        @kernelgate.kernel("raises")
        def raises(x):
            raise ValueError({HOSTILE!r})
    """)
    ran = gate("run", "<b>.h5", "--impl", mine, "--junit", "r.xml", "--html", "r.html")
    assert ran.verdicts == ["pass", "fail", "error"], ran.out + ran.err
    (tmp_path / "results.json").rename(tmp_path / "r.json")
    return ran


def test_hostile_text_stays_text_in_the_terminal_and_xml(gate, hostile, tmp_path):
    merged = gate("report", "r.json", "--junit", "merged.xml")
    assert merged.status == 1
    for out in hostile.out, merged.out:
        assert printable(HOSTILE) in out and out.replace("\n", "").isprintable()
    for name in "r.xml", "merged.xml":
        root = ET.parse(tmp_path / name).getroot()
        assert root.find(".//testcase[failure]").get("name") == printable(f"softmax/{HOSTILE}")
        assert f"at {printable(HOSTILE)}[4," in root.find(".//failure").get("message")
        assert "</pre><script>" in root.find(".//error").text


# Runs in the browser, beside a frame that holds the page as it was written.
PROBE = """<iframe src="r.html" width="1200" onload="
  const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
  const image = page.images[0], canvas = new OffscreenCanvas(1, 5).getContext('2d');
  canvas.drawImage(image, 0, 0);
  document.body.textContent = JSON.stringify({
    title: page.title,
    text: page.body.textContent,
    headings: all('h1, h2').map(one => one.textContent),
    sources: all('script, link, [src], [href]').map(one => one.src),
    shown: image.getBoundingClientRect().width > 100,
    wrong_rows: [0, 1, 2, 3, 4].filter(row => canvas.getImageData(0, row, 1, 1).data[3]),
    bars: all('.bar i').map(one => one.style.width),
    too_wide: page.documentElement.scrollWidth > 1200,
  })"></iframe>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser(hostile, tmp_path):
    (tmp_path / "probe.html").write_text(PROBE)
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}"]
    browser += ["--allow-file-access-from-files", "--disable-background-networking", "--dump-dom"]
    dom = subprocess.check_output([*browser, tmp_path / "probe.html"], text=True, timeout=120)
    seen = json.loads(html.unescape(dom.partition("<body>")[2].partition("</body>")[0]))
    assert seen["title"] == "kernelgate: FAIL"
    assert seen["headings"][:2] == ["FAIL", "Failures"]
    assert printable(f"softmax/{HOSTILE}") in seen["text"]
    assert f"{printable(HOSTILE)}[5, 33]" in seen["text"]
    assert "ValueError: </pre><script>" in seen["text"]
    (source,) = seen["sources"]
    assert base64.b64decode(source.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")
    assert seen["shown"] and seen["wrong_rows"] == [4] and not seen["too_wide"]
    assert seen["bars"] == ["100%", f"{hostile.cases[0]['used']:.0%}"]
