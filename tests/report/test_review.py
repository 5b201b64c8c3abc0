"""The review page, in a real browser."""

import json
import os
import shutil

import numpy as np
import pytest
from datasets import Dataset
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from hf_dihcl import clean_dataset
from hf_dihcl.checkpoint.marks import identify_private_file
from hf_dihcl.report import build_report
from simulated_runs import build_labels, save_simulated_run

BROWSER = os.environ.get("CHROME") or next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")

CLASS_NAMES = ["</script><script>document.title='run'</script>", "$x^$ & café", "猫"]
TRUE_LABELS, LABELS = build_labels(200)
DATASET = Dataset.from_dict(
    {
        "text": [f"<img src=x onerror=alert({i})> <!-- {'long' * 30}" for i in range(200)],
        "image": [Image.new("L", (200, 100), i) for i in range(200)],
        "labels": LABELS,
    }
)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = save_simulated_run(tmp_path_factory.mktemp("run"), TRUE_LABELS, LABELS, DATASET, None, CLASS_NAMES)
    build_report(directory, DATASET).save(directory / "page.html")
    return directory


@pytest.fixture
def page(browser, run):
    """The open page, which must make no request, and cause no error or dialog."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or events.append(request.url))
    page.on("console", lambda message: message.type == "error" and events.append(message.text))
    page.on("pageerror", lambda error: events.append(error))
    page.on("dialog", lambda dialog: events.append(dialog.message))
    page.goto((run / "page.html").as_uri())
    yield page
    page.close()
    assert events == []


def list_indices(page):
    return [int(text.split()[1]) for text in page.locator(".entry small").all_text_contents()]


def download_decisions(page, directory):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(path := directory / "renamed.json")
    return path


def test_page_opens_with_the_answer_and_shows_the_users_text_as_text(page):
    assert "20of 200 training rows look wrongly labelled" in page.text_content("#issues")
    assert page.text_content("#savings b") == "50%" and page.title().endswith("hf-dihcl report")
    entry, index = page.locator(".entry").first, list_indices(page)[0]
    assert entry.bounding_box()["y"] < page.viewport_size["height"]
    assert entry.locator("q").text_content() == DATASET["text"][index]
    assert entry.locator(".given").text_content() == CLASS_NAMES[LABELS[index]]
    assert entry.locator(".suggestion").text_content() == f"→ {CLASS_NAMES[TRUE_LABELS[index]]}"
    assert page.evaluate("[...document.images].filter(image => !image.naturalWidth).length") == 0
    assert page.locator(".figure").count() == 6


def test_filters_and_search_select_rows(page):
    page.select_option("#issue-filter", "label")
    expect(page.locator("#status")).to_contain_text("1 to 12 of 20 listed rows")
    page.select_option("#class-filter", "1")
    assert sorted(list_indices(page)) == list(range(3, 200, 30))
    page.fill("#search", "ALERT(33)")
    assert list_indices(page) == [33]
    page.fill("#search", "absent")
    expect(page.locator("#status")).to_contain_text("No listed row matches")


def test_decisions_by_keyboard_and_mouse_survive_a_reload_and_clean_the_data(page, run, tmp_path):
    indices, entries = list_indices(page), page.locator(".entry")
    for key in ["ArrowDown", "k", "d", "r", "k", "ArrowUp", "u", "l", "End", "Enter"]:
        page.keyboard.press(key)
    entries.nth(4).get_by_text("Relabel").click()
    entries.nth(5).get_by_text("Keep").dblclick()
    entries.nth(6).locator("select").click()
    page.keyboard.press("Escape")
    entries.nth(6).locator("select").select_option(str(other_label := (LABELS[indices[6]] + 1) % 3))
    page.reload()
    last_action = "keep" if LABELS[indices[3]] == 2 else "relabel"
    expected = ["keep", "drop", "relabel", last_action, "relabel", "", "relabel"]
    assert [entries.nth(i).get_attribute("data-action") for i in range(7)] == expected

    path = download_decisions(page, tmp_path)
    assert identify_private_file(path) is not None
    cleaned = clean_dataset(DATASET.add_column("id", range(200)), run, path)
    actual = dict(zip(cleaned["id"], cleaned["labels"], strict=True))
    expected = [LABELS[indices[0]], None, TRUE_LABELS[indices[2]], 2, TRUE_LABELS[indices[4]], None, other_label]
    assert [actual.get(index) for index in indices[:7]] == expected and len(actual) == 185


def test_keyboard_moves_across_pages(page):
    first_page = list_indices(page)
    for key in ["ArrowDown", *"d" * 13]:
        page.keyboard.press(key)
    expect(page.locator("#status")).to_have_text("13 to 24 of 200 listed rows, 13 decided")
    page.select_option("#decision-filter", "decided")
    assert list_indices(page) == first_page


def test_page_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator(".entry").first.get_by_text("Drop").click()
    expect(page.locator("#status")).to_contain_text("1 decided")


def test_review_works_in_a_notebook_frame_that_has_no_storage(browser, run, tmp_path):
    page = browser.new_page()
    page.set_content(build_report(run)._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator(".entry").first.get_by_text("Keep").click()
    expect(frame.locator("#storage-warning")).to_be_visible()
    with page.expect_download() as download:
        frame.locator("#download").click()
    assert [entry["action"] for entry in json.loads(download.value.path().read_text())["decisions"]] == ["keep"]


def test_page_of_a_million_rows_is_small_and_says_what_it_lists(browser, tmp_path):
    true_labels, labels = build_labels(1_000_000)
    path = build_report(save_simulated_run(tmp_path, true_labels, labels)).save(tmp_path / "page.html")
    page = browser.new_page()
    page.goto(path.as_uri())
    assert path.stat().st_size < 3_000_000 and "lists 5,000 of the 1,000,000 rows" in page.text_content("#listing")
    assert page.text_content("#issues b") == "100,000" and (np.array(list_indices(page)) % 10 == 3).sum() == 12
