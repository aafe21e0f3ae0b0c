"""The manual: its examples run as written, its links lead somewhere, and its generated tables are current."""

import re
from pathlib import Path

import pytest

from antiphon.model_defs.registry import MODELS
from antiphon.profiling.costs import cost_tables
from antiphon.profiling.tables import markdown

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
COSTS = ROOT / "docs" / "reference" / "costs.md"
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_guide_shows_the_model_that_the_tests_run():
    assert (ROOT / "examples" / "echo.py").read_text() in (ROOT / "docs" / "adding-a-model.md").read_text()


@pytest.mark.full
@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_prints(code, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out.strip()


@pytest.mark.full
@pytest.mark.parametrize("model", MODELS)
def test_the_table_of_a_models_stages_is_current(model):
    assert cost_tables.stage_table(model) in COSTS.read_text()


@pytest.mark.full
@pytest.mark.parametrize("case", cost_tables.CASES, ids=lambda case: "-".join(map(str, case)))
def test_the_table_of_calls_is_current(case):
    row = markdown([cost_tables.calls_row(case)]).splitlines()[-1]
    assert row.split() in map(str.split, COSTS.read_text().splitlines())
