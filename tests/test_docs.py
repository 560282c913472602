import re
import shlex
from pathlib import Path

import click
import pytest

from dsource.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their examples measure for many seconds.
SLOW_PAGES = {"profile.md", "tune.md"}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return FENCED.sub("", text_of(page))


def blocks_of(page, *languages):
    return [code for language, code in FENCED.findall(text_of(page)) if language in languages]


def code_spans_of(page):
    return re.findall(r"`([^`]+)`", prose_of(page))


def command_lines_of(page):
    """Return the arguments of each `dsource` command in a page's shell blocks and code spans."""
    lines = "\n".join(blocks_of(page, "sh", "console") + code_spans_of(page))
    found = re.findall(r"(?:^(?:\$ |\w+=\w+ )?|bin/)dsource ([a-z].*)", lines, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


def parse(arguments):
    """Raise a UsageError unless the command and its options exist, and have the right numbers of values."""
    _, command, rest = main.resolve_command(click.Context(main), arguments)
    command.make_parser(click.Context(command)).parse_args(rest)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_command_is_shown_and_every_command_line_parses():
    lines = [arguments for page in PAGES for arguments in command_lines_of(page)]
    assert {arguments[0] for arguments in lines} == set(main.list_commands(None))
    for arguments in lines:
        parse(arguments)


@pytest.mark.parametrize("line", ["profiles demo", "profile demo --no-such-flag", "check demo --timeout"])
def test_a_wrong_command_line_does_not_parse(line):
    with pytest.raises(click.UsageError):
        parse(line.split())


def test_options_named_in_prose_exist():
    known = {"--help"}
    for name in main.list_commands(None):
        for parameter in main.get_command(None, name).params:
            known.update(parameter.opts)
    # The measurements name the options of benchmarks.
    spans = [span for page in PAGES if page.name != "measurements.md" for span in code_spans_of(page)]
    assert {span.split()[0] for span in spans if span.startswith("--")} <= known


@each_page
def test_links_and_paths_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
    folders = "dsource|models|profiling|cli|tests|benchmarks|examples"
    for path in re.findall(rf"[`\s]((?:{folders})/[\w./-]*)", text_of(page)):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    readme = text_of(PAGES[0])
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for block in blocks_of(page, "python"):
        code = compile(block, page.name, "exec")
        if page.name not in SLOW_PAGES:
            exec(code, names)


def test_the_walkthrough_quotes_the_lines_of_its_script():
    script = text_of(ROOT / "examples" / "slow_training.py").splitlines()
    quoted = re.findall(r"slow_training\.py:(\d+)\s+(train = .*)", text_of(ROOT / "docs" / "walkthrough.md"))
    assert quoted
    for number, line in quoted:
        assert script[int(number) - 1] == line
