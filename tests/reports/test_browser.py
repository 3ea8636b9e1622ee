import shutil

import pytest
from playwright.sync_api import sync_playwright

REPLAY = "replay checkpoints/tiny-llama --config checkpoints/half-adamw/train.sh --data checkpoints/train.jsonl"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(project, browser):
    """Opens a command's report. The page must fetch nothing, run nothing and log nothing."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: request.is_navigation_request() or events.append(request.url))
    for kind in ["console", "dialog", "pageerror"]:
        page.on(kind, lambda event: events.append(event))

    def open_report(line):
        (project.path / "report.html").write_text(project.audit(f"{line} --format html"))
        page.goto((project.path / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert not events


def test_a_replay_shows_every_part(show):
    page = show(f"{REPLAY} --show-rows")
    assert page.inner_text("h1") == "The run breaks, and a fix is confirmed"
    assert page.locator("#fixes .badge").all_inner_texts()[-1] == "confirmed"
    assert "".join(page.locator("#tokens p:not(.legend) .supervised").all_text_contents()).startswith(" The ")
    for part in ["#replay circle", "#layers .heat i", "#magnitudes .bar"]:
        assert page.locator(part).last.bounding_box()["height"] > 0, part


def test_damage_has_its_own_colour_and_the_log_shows_where_it_began(show):
    page = show("checkpoints/half-adamw/checkpoint-3")
    paint = "cell => getComputedStyle(cell).backgroundImage"
    assert "gradient" in page.locator(".heat i.broken").first.evaluate(paint)
    assert "from step 2" in page.inner_text("#history")
    assert show("checkpoints/healthy-run").locator(".heat i.broken, .loose i.broken, svg .broken").count() == 0


def test_hostile_names_stay_text(show, hostile):
    page = show("hostile.safetensors")
    assert hostile in page.inner_text("article")
    assert page.get_attribute(".heat i.broken", "title") == f"{hostile}: 1 NaN value"
    assert page.locator("script, img").count() == 0


@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_never_scrolls_sideways(show, width):
    page = show(REPLAY)
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_ten_thousand_tensors_make_a_small_page(project, show):
    names = [f"layers.{layer}.experts.{expert}.w{at}" for layer in range(50) for expert in range(50) for at in range(4)]
    project.safetensors("experts.safetensors", dict.fromkeys(names, 0.02) | {names[7777]: float("inf")})
    page = show("experts.safetensors")
    assert page.get_attribute(".heat i.broken", "title").startswith(names[7777])
    assert page.locator("*").count() < 1000
