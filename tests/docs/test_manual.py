import re
from dataclasses import fields
from pathlib import Path

import pytest

import hf_dihcl
from manual import read_code_blocks, run_page

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page)], ids=lambda page: page.name)
def test_the_code_blocks_run_and_train(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = run_page(page)
    if "curriculum" in namespace:
        state = namespace["curriculum"].state
        assert state.step == state.max_steps and state.visits < 0.9 * state.plain_visits
        assert (namespace["model"](namespace["x"]).argmax(1) == namespace["y"]).float().mean() > 0.95
    else:
        assert namespace["trainer"].state.global_step == namespace["trainer"].state.max_steps > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text, tests = (
        page.read_text(encoding="utf-8"),
        "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/*.py")),
    )
    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("configuration", [field.name for field in fields(hf_dihcl.DIHCLConfig)]),
        ("syllabus", [field.name for field in fields(hf_dihcl.SyllabusConfig)]),
        ("api", hf_dihcl.__all__),
    ],
)
def test_every_public_name_is_documented(page, names):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    assert [name for name in names if f"`{name}" not in text] == []
