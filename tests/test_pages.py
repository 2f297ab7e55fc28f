"""The pages, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.runs import run_training, save_jsonl

MARKUP = '</script><img src=x onerror="document.title=1"><b>&amp; {{ 1 + 1 }}'
TURNS = 7179  # as many as OpenDialKG's two test sets have


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable or pytest.skip("needs Chromium on the PATH"))


@pytest.fixture(scope="module")
def report(tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    records = [
        {"history": [f"{n} {MARKUP}"], "knowledge": MARKUP, "chosen": MARKUP, "rejected": "<i>No</i>"}
        for n in range(60)
    ]
    source = f"dataset.source={save_jsonl(directory / '<u>.jsonl', records)}"
    return (
        run_training(tiny, directory / "<s>run", source, "eval.max_examples=6", "eval.base_model=true", name="suppress")
        / "report.html"
    )


def open_page(browser, path, **options):
    """Also returns what went wrong: errors, and requests for anything but the file."""
    page, problems = browser.new_context(offline=True, **options).new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.endswith(".html") or problems.append(request.url))
    page.goto(path.as_uri())
    return page, problems


@pytest.mark.parametrize(("scheme", "width"), [("light", 1300), ("dark", 1300), ("light", 360), ("dark", 360)])
def test_the_report(browser, report, scheme, width):
    page, problems = open_page(browser, report, color_scheme=scheme, viewport={"width": width, "height": 800})
    expect(page.locator("figure svg")).to_have_count(4)
    expect(page.locator("#scores tr").nth(1)).to_contain_text("[")
    expect(page.locator(".sample .token.error").first).to_be_visible()
    expect(page.locator(".turn")).to_have_count(6)
    expect(page.locator(".turn").first).to_contain_text(MARKUP)
    expect(page.locator(".sample pre").first).to_contain_text(MARKUP)
    expect(page.locator("img, b, i, u, s")).to_have_count(0)
    assert page.title().startswith("<s>run")
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    def get_brightness(selector, attribute):
        color = page.evaluate("([s, a]) => getComputedStyle(document.querySelector(s))[a]", [selector, attribute])
        return int(color.removeprefix("rgb(").split(",")[0])

    background = get_brightness("body", "backgroundColor")
    assert (background < 50) == (scheme == "dark")
    assert min(abs(get_brightness(*ink) - background) for ink in [("body", "color"), ("svg text", "fill")]) > 150
    assert not problems


def test_the_comparison_charts_the_marked_errors(browser, negaposi, report, tmp_path):
    runs = report.parent / "base", report.parent
    negaposi("compare", *runs, "--output", tmp_path / "page.html")
    values = [json.loads((run / "metrics.json").read_text())["test"]["first_error_probability"] for run in runs]
    page, problems = open_page(browser, tmp_path / "page.html")
    chart = page.locator(".bars").first
    expect(chart.locator("strong")).to_have_text([f"{value:.2f}" for value in values])
    before, after = (bar.bounding_box()["width"] for bar in chart.locator("div").all())
    assert after / before == pytest.approx(values[1] / values[0], rel=0.01)
    assert not problems and page.locator("s").count() == 0


def test_the_comparison_with_all_the_test_replies(browser, negaposi, tmp_path):
    rows = [
        {"id": n, "dialogue_id": n // 6, "reference": "It is in Hawaii.", "prediction": "I do not know."}
        for n in range(TURNS)
    ]
    rows[-1]["knowledge"] = "It located in Hawaii"
    save_jsonl(tmp_path / "a.jsonl", rows)
    rows[-1]["prediction"] = f"🦔 I think that it is in Texas. {MARKUP}"
    save_jsonl(tmp_path / "b.jsonl", rows)
    negaposi("compare", tmp_path / "a.jsonl", tmp_path / "b.jsonl", "--output", tmp_path / "page.html")

    page, problems = open_page(browser, tmp_path / "page.html", viewport={"width": 360, "height": 800})
    expect(page.locator("#count")).to_have_text("7,179 of 7,179")
    page.click("#more")
    expect(page.locator(".turn")).to_have_count(100)
    page.fill("#search", "TEXAS")
    expect(page.locator(".turn .text")).to_have_text(
        [rows[-1]["knowledge"], "It is in Hawaii.", "I do not know.", rows[-1]["prediction"]]
    )
    expect(page.locator(".turn mark").first).to_have_text("Texas")
    page.fill("#search", "")
    page.check("#marked")
    expect(page.locator("#count")).to_have_text("1 of 7,179")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert not problems and page.locator("img, b").count() == 0
