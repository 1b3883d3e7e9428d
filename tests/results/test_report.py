import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gguf_graft import score_answers
from gguf_graft.results import charts
from gguf_graft.results.files import Curve, Figure, Point, load_result, make_result, save_result
from gguf_graft.results.report import read_results, report
from gguf_graft.results.subject import Hardware, ModelFile, Subject
from tests.builders import listing

SAMPLE = Path(__file__).parents[1] / "samples/publishing/result-v1.json"
SUBJECT = Subject(
    [ModelFile("model", "m_Q4_K.gguf", 1, "ab" * 32)],
    hardware=Hardware("cpu", 2, 1, "Linux", ["CUDA0: Some card"]),
)
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def save(tmp_path):
    def make(name, kind="probe", subject=SUBJECT, **fields) -> Path:
        path = tmp_path / f"{name}.json"
        save_result(make_result(kind, subject, **{"label": name, **fields}), path)
        return path

    return make


def heights(svg: Path, colour: str) -> list[float]:
    """Of the first line in this colour."""
    paths = ElementTree.parse(svg).iter(f"{SVG}path")
    line = next(p for p in paths if f"fill: none; stroke: {colour}" in p.get("style", ""))
    return [-float(y) for y in re.findall(r"[ML] \S+ (\S+)", line.get("d"))]


def test_tables_and_charts_show_the_results_and_repeat_exactly(command, save, tmp_path):
    for name, rates in (("fork", (90.0, 60.0, 50.0)), ("stock", (50.0, 40.0, 10.0))):
        points = [Point(1024 * n, [r + 9, r, r - 1]) for n, r in enumerate(rates)]
        save(f"{name}-speed", "speed", label=name, curves=[Curve("decode", points[::-1])])
        costs = Curve("batch_cost", [Point(1, [1.0]), Point(8, [200 / rates[0]])], "depth 0")
        save(f"{name}-widths", "batches", label=name, curves=[costs])
    (tmp_path / "other.json").write_text("{}")
    first, second = tmp_path / "a", tmp_path / "b"
    text = command("report", tmp_path, "--out", first).out
    assert text == (first / "report.md").read_text()
    assert "| 1,024 | 60 (59 to 69) | 40 (39 to 49) |\n" in text
    assert "| 8 | 2.222 | 4 |\n" in text
    assert "[fork, depth 0](report-data/fork-widths.json)" in text
    assert "| m_Q4_K.gguf `abababababab` | - | Some card |" in text

    top, middle, bottom = heights(first / "speed.svg", charts.COLOURS[0])
    assert (top - middle) / (middle - bottom) == pytest.approx(3)
    assert heights(first / "speed.svg", charts.COLOURS[1])[0] == pytest.approx(bottom)
    words = {node.text for node in ElementTree.parse(first / "overview.svg").iter(f"{SVG}text")}
    assert {"Cost by batch width", "Some card", "fork", "stock, depth 0"} <= words

    assert command("report", tmp_path, "--out", second).code == 0
    charts_drawn = [name for name in listing(first) if name.endswith(".svg")]
    assert charts_drawn == ["batch-cost.svg", "overview.svg", "speed.svg"]
    for path in filter(Path.is_file, first.rglob("*")):
        assert path.read_bytes() == (second / path.relative_to(first)).read_bytes()
        assert path.stat().st_size < 30_000


@pytest.mark.parametrize("page", ["#ffffff", "#0d1117"])
def test_every_colour_shows_on_a_light_and_a_dark_page(page):
    def luminance(colour: str) -> float:
        channels = [byte / 255 for byte in bytes.fromhex(colour[1:])]
        linear = [c / 12.92 if c < 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    for colour in (charts.INK, *charts.COLOURS):
        low, high = sorted([luminance(colour), luminance(page)])
        assert high / low > 3


def test_failures_errors_and_simulations_are_not_hidden(command, save, tmp_path):
    simulated = replace(SUBJECT, flags=["--spec-synth-rates", "0.7"])
    files = [
        save("a", label="m", passed=True, figures=[Figure("rate", 12.345, "tok/s", 0.456)]),
        save("b", label="m", passed=False, figures=[Figure("count", 12345)]),
        save("c", subject=simulated, figures=[Figure("rate", 0.0, "tok/s")]),
    ]
    text = command("report", *files, files[0], "--out", tmp_path).out
    assert "| Model | Rate (tok/s) | Count | Verdict |" in text
    assert "| [m](a.json) | 12.35 (standard error 0.46) | - | passed |" in text
    assert "| [m (2)](b.json) | - | 12,345 | **FAILED** |" in text
    assert "| [c, simulated acceptance](c.json) | 0 | - | - |" in text


def test_the_folder_stands_alone(save, tmp_path):
    out = tmp_path / "out"
    for name in ("one", "two", "out"):
        (tmp_path / name).mkdir()
    files = [save(name, label=name) for name in ("one/r", "two/r", "out/own")]
    (out / "link.json").symlink_to(save("linked"))
    page = report([*files, out / "link.json"], out).markdown
    moved = out.rename(tmp_path / "one/moved")
    paths = [moved / path for path in set(re.findall(r"\]\((.*?)\)", page))]
    assert all(path.resolve().is_relative_to(moved) for path in paths)
    assert {load_result(path).label for path in paths} == {"one/r", "two/r", "out/own", "linked"}


def test_reports_of_format_1_lead_with_the_figure_that_matters(save, tmp_path):
    def frozen(kind: str):
        return json.loads((SAMPLE.parents[1] / f"serving/{kind}-report-v1.json").read_text())

    probe, identity, tune = map(frozen, ("probe", "identity", "tune"))
    for name, speedups in (("gain", (4.0, 1.0)), ("loss", (1.28, 0.5))):
        probe["prompts"] = [probe["prompts"][0] | {"name": str(s), "speedup": s} for s in speedups]
        save(name, data=probe, passed=True)
    identity["drafted"] = [identity["drafted"][0] | {"identical": count} for count in (2, 1)]
    save("same", "identity", data=identity, passed=False)
    save("tuned", "tune", data=tune)
    answers = shutil.copy(SAMPLE.with_name("answers-v1.jsonl"), tmp_path)
    scores = score_answers(Path(answers))
    save("scored", "eval", data=scores)
    page = report([tmp_path], tmp_path).markdown.replace("\N{MULTIPLICATION SIGN}", "x")
    assert re.search(r"\(gain.json\) \| \*\*2.00x\*\* \|.*\| passed \|\n", page)
    assert re.search(
        r"\(loss.json\) \| \*\*0.80x\*\* \|.*\| \*\*slower with drafting\*\* \|\n", page
    )
    assert "(same.json) | **3 of 4** |" in page
    assert f"(tuned.json) | **{tune['speedup']:.2f}x** |" in page
    low, high = scores.total.interval
    assert f"(scored.json) | **{scores.total.accuracy:.1%}** | {low:.1%} to {high:.1%} |" in page


def test_a_server_that_graft_did_not_start_is_not_taken_for_a_cpu(command, save, tmp_path):
    by_url = replace(SUBJECT, hardware=replace(SUBJECT.hardware, devices=[]))
    files = [save("a", subject=by_url), save("b", subject=replace(by_url, invariant=True))]
    text = command("report", *files, "--out", tmp_path).out
    assert re.findall(r"cpu, 2 cores(.*?) \|", text) == [", GPU not known", ""]


def test_a_label_is_never_markup(command, save, tmp_path):
    label = "_<script>$\\x$ | [a](b)\n模"
    path = save("a b", label=label, curves=[Curve("decode", [Point(0, [1.0])])], command=["`<i>"])
    text = command("report", path, "--out", tmp_path).out
    assert r"[\_&lt;script&gt;\$\\x\$ \| \[a\](b)\\n模](a%20b.json)" in text
    assert "<" not in text
    words = [node.text for node in ElementTree.parse(tmp_path / "speed.svg").iter(f"{SVG}text")]
    assert label.replace("\n", "\\n") in words


def test_bad_input_writes_nothing(command, save, tmp_path):
    out, other = tmp_path / "out", tmp_path / "probe.json"
    other.write_text('{"format_version": 1, "passed": true}')
    assert command("report", other, "--out", out).refused("is not a result")
    assert command("report", tmp_path, "--out", out).refused("holds no results")
    assert not out.exists()
    (tmp_path / "report.md").write_text("mine")
    assert command("report", save("a"), "--out", tmp_path).refused("already exists")
    assert (tmp_path / "report.md").read_text() == "mine"


def test_the_frozen_result():
    result = load_result(SAMPLE)
    assert (result.kind, result.passed) == ("numerics", True)
    assert result.subject.models[0].sha256.startswith("d4108701d20c9978")
    assert [point.x for point in result.curves[0].points] == list(range(1, 9))


def test_every_result_of_the_project_is_reported_with_its_misses(tmp_path):
    folder = Path(__file__).parents[2] / "results"
    page = report([folder], tmp_path).markdown
    for path in folder.glob("*.json"):
        assert f"/{path.name})" in page
    figures = [figure for path in folder.glob("*.json") for figure in load_result(path).figures]
    assert page.count("**missed**") == sum(figure.met is False for figure in figures)
    assert page.count("(met: ") == sum(figure.met is True for figure in figures) > 0


def test_results_in_a_folder_however_they_were_saved(tmp_path):
    text = SAMPLE.read_text()
    (tmp_path / "a.json").write_text(text, "utf-16")
    (tmp_path / "b.JSON").write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "c.json").write_text(json.dumps(json.loads(text), sort_keys=True))
    (tmp_path / "other.json").write_text('{"note": "graft-result", "format": "other"}')
    (tmp_path / "binary.json").write_bytes(bytes(8))
    with pytest.warns(UserWarning, match="binary.json is not text.* left out"):
        assert list(read_results([tmp_path]).values()) == [load_result(SAMPLE)] * 3
    save_result(load_result(SAMPLE), tmp_path / "a.json", force=True)
