import dataclasses
import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from dsource.profiling import load_report
from dsource.profiling.render.charts import arrange, histogram
from dsource.profiling.reports.profile import Machine, StageReport, StepTimes
from dsource.profiling.results import Profile

MARKUP = "<marquee>\"'><img src=x onerror=alert(1)></style><script>alert(1)</script>{{7*7}}$x$&amp;"
FIXED_WORDS = {"kind", "verdict", "cause", "limit", "per", "basis", "status", "png"}
THEMES = {
    "<body data-jp-theme-light=false>": "dark",
    "<body data-jp-theme-light=true>": "light",
    "<body class=vscode-dark>": "dark",
    "<body class=vscode-light>": "light",
    "<body class=vscode-high-contrast>": "dark",
    "<body class='vscode-high-contrast vscode-high-contrast-light'>": "light",
    "<html theme=dark>": "dark",
    "<html theme=light>": "light",
    "<body>": None,
}

# The page under test has no script. This one sits in a page around it, and reports what the browser made of it.
PROBE = """<script>
addEventListener("load", () => {
  const look = page => ({
    text: page.querySelector(".ds").textContent,
    background: page.defaultView.getComputedStyle(page.querySelector(".ds")).backgroundColor,
    tags: [...new Set([...page.querySelectorAll(".ds *")].map(element => element.localName))],
    pictures: [...page.images].map(image => image.naturalWidth),
    requests: page.defaultView.performance.getEntriesByType("resource").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    stages: [...page.querySelectorAll(".ds-stage")].map(stage => ({
      ...stage.getBoundingClientRect().toJSON(),
      colour: page.defaultView.getComputedStyle(stage).backgroundColor,
    })),
  });
  const styles = page => [...page.querySelectorAll("body, #host, #host *")].map(element => {
    const style = page.defaultView.getComputedStyle(element);
    return ["color", "background", "font", "margin", "padding", "box-sizing"].map(key => style.getPropertyValue(key));
  });
  const seen = {};
  for (const {name, contentDocument: page} of document.querySelectorAll("iframe"))
    seen[name] = name.startsWith("notebook") ? styles(page) : look(page);
  document.body.textContent = JSON.stringify(seen);
});
</script>"""


def with_markup(value):
    """A report whose every free text is markup."""
    if dataclasses.is_dataclass(value):
        names = {field.name for field in dataclasses.fields(value)} - FIXED_WORDS
        return replace(value, **{name: with_markup(getattr(value, name)) for name in names})
    if isinstance(value, dict):
        return {key + MARKUP: part for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(with_markup, value))
    return MARKUP if isinstance(value, str) else value


@pytest.fixture(scope="module")
def seen(samples, profile, tmp_path_factory):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    host = "<!doctype html><div id=host><h1>a</h1><h2>b</h2><p><code>c</code></p><table><tr><td>d</table></div>"
    pages = {path.stem: with_markup(load_report(path)).to_html() for path in samples.iterdir()}
    pages |= {"plain": profile.to_html(), "phone": profile.to_html()}
    pages |= {"notebook": host, "notebook with report": host + profile._repr_html_()}
    frames = [
        f'<iframe name="{name}" width={400 if name == "phone" else 1100} srcdoc="{html.escape(page)}"></iframe>'
        for name, page in pages.items()
    ]
    # A frame takes its preferred colour scheme from the page around it, as that does from the system.
    for system in ("light", "dark"):
        for marker in THEMES:
            page = html.escape(marker + profile._repr_html_())
            frames.append(f'<iframe name="{system} {marker}" style="color-scheme: {system}" srcdoc="{page}"></iframe>')
    folder = tmp_path_factory.mktemp("browser")
    (folder / "probe.html").write_text(f"<!doctype html><meta charset=utf-8>{PROBE}{''.join(frames)}", "utf-8")
    command = [browser, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    command += ["--disable-background-networking", "--disable-component-update", f"--user-data-dir={folder / 'user'}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom", (folder / "probe.html").as_uri()]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=600).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


@pytest.mark.parametrize("kind", ["profile", "tune", "check", "compare"])
def test_markup_in_names_and_labels_stays_text(seen, kind):
    assert seen[kind]["text"].count(MARKUP) > 3
    assert not {"marquee", "script"} & set(seen[kind]["tags"])
    assert seen[kind]["pictures"] == ([4] if kind == "profile" else [])
    assert seen[kind]["requests"] == 0


def test_the_page_has_the_answer_and_the_evidence(seen):
    for text in ("75%", "train.py:12", "images = records.map(decode)", "DecodeJpeg", "no-prefetch", "median"):
        assert text in seen["plain"]["text"]


def test_the_diagram_has_branches_side_by_side_and_inner_stages_inside(seen):
    files, interleave, records, decode, _lines, parse, zipped, batch, _model = seen["plain"]["stages"]
    assert decode["right"] < parse["left"]
    assert files["bottom"] < interleave["top"] < records["top"] < records["bottom"] < interleave["bottom"]
    assert max(decode["bottom"], parse["bottom"]) < zipped["top"] < batch["top"]
    assert len({decode["colour"], parse["colour"], batch["colour"]}) == 3


def test_the_page_fits_a_phone(seen):
    assert not seen["phone"]["overflows"]


def test_a_notebook_keeps_its_own_styles(seen):
    assert seen["notebook with report"] == seen["notebook"]


@pytest.mark.parametrize("system", ["light", "dark"])
def test_the_theme_is_the_notebooks_or_else_the_systems(seen, system):
    colours = {"light": "rgb(244, 245, 247)", "dark": "rgb(16, 19, 24)"}
    expected = {marker: colours[theme or system] for marker, theme in THEMES.items()}
    assert {marker: seen[f"{system} {marker}"]["background"] for marker in THEMES} == expected


def test_a_page_refers_to_nothing_outside_it(report, tmp_path):
    report.save(tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text("utf-8")
    assert page.startswith("<!doctype html>")
    assert not re.search(r'<script|url\(|@import|(src|href)="(?!data:)', page)


def test_control_characters_are_spelled_out(profile):
    assert "a\\u202eb\\udc80" in replace(profile, target="a\u202eb\udc80").to_html()


def test_the_barest_profile_has_a_page():
    nothing = {"stall_fraction": None, "choke": None, "stages": (), "first_batch_ms": 0.0}
    bare = Profile(
        target="x",
        mode="train",
        verdict="input-only",
        step_ms=StepTimes(input=2.5),
        machine=Machine(cores=1),
        **nothing,
    )
    assert "2.5 ms" in bare.to_html()
    assert "None" not in bare.to_html()


def test_a_thousand_concatenations_are_cut_in_the_diagram_and_whole_in_the_table(profile):
    joins = [StageReport(id=n, feeds=n - 1 if n else None, stage="concatenate") for n in range(1000)]
    parts = [StageReport(id=1000 + n, feeds=n, stage=f"part{n}") for n in range(1000)]
    page = replace(profile, stages=(*parts, *joins)).to_html()
    assert "Earlier branches" in page
    assert "part999" in page


def test_no_stage_is_hot_beside_a_much_slower_model(profile):
    idle = replace(profile, verdict="compute-bound", choke=None, step_ms=StepTimes(real=160, dummy=160, input=19))
    decode = arrange(idle)[0].branches[0].nodes[-1]
    assert (decode.heat, arrange(profile)[0].branches[0].nodes[-1].heat) == (0.1, 1)


@pytest.mark.parametrize(("slow", "is_log"), [(4.0, False), (4000.0, True)])
def test_histograms_share_an_axis(slow, is_log):
    chart = histogram({"real": [slow] * 3, "dummy": [1.0, 1.0, 2.0], "input": []})
    real, dummy = chart.series
    assert chart.is_log == is_log
    assert real.heights[-1] == 1
    assert ([height for height in dummy.heights if height], dummy.median, dummy.p95) == ([1, 0.5], 1, 2)
    assert all(0 <= place <= 1 for place, _ in chart.ticks)
