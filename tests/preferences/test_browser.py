"""The page in Chromium, through a whole run with a kill and a resume. It leaves screenshots in the test's folder."""

import shutil
from pathlib import Path

import pytest

from tests.preferences.parts import answers_in, command, last_logged
from tests.roles.parts import wait_for

pytestmark = pytest.mark.browser

NAME = "<b>a & b"
RUN = ("sac-pendulum", "reward_model.type=preferences", "reward_model.teacher=browser", f"run.name={NAME}")
RUN += ("run.env_steps=1500", "run.checkpoint_every=400", "eval.episodes=1", "run.compile=false")
RUN += ("reward_model.labels=12", "reward_model.round_labels=4", "reward_model.segment_length=15")
LEFT, RIGHT, DOWN = "\ue012", "\ue014", "\ue015"  # WebDriver's codes for the arrows


class Tab:
    def __init__(self, browser, link):
        browser.switch_to.new_window("tab")
        browser.get(link)
        self._browser, self._handle = browser, browser.current_window_handle

    def run(self, script):
        self._browser.switch_to.window(self._handle)
        return self._browser.execute_script(script)

    def text(self, name):
        return self.run(f"return document.getElementById('{name}').textContent")

    def await_pair(self, number):
        ready = "return !document.querySelector('button').disabled && document.getElementById('left').src"
        wait_for(lambda: str(self.run(ready)).endswith(f"/pairs/{number}/left.webp"))

    def press(self, keys):
        self.run("")
        self._browser.find_element("tag name", "body").send_keys(keys)

    def answer(self, number, keys):
        self.await_pair(number)
        self.press(keys)
        wait_for(lambda: f"pair {number}" in self.text("notice"))

    def fits(self, width, height, picture):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self._browser.save_screenshot(picture)
        lowest = self.run("return document.getElementById('others').getBoundingClientRect().bottom")
        return self.run("return document.documentElement.scrollWidth") <= width and lowest <= height


@pytest.fixture
def browser():
    from selenium import webdriver

    options, driver = webdriver.ChromeOptions(), shutil.which("chromedriver")
    assert driver, "This test needs Chromium and its driver. On Debian: apt install chromium chromium-driver"
    for argument in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-background-networking"):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def test_a_person_teaches_a_whole_run(browser):
    with command(*RUN, "--out", "run") as run:
        tab = Tab(browser, run.link)
        tab.answer(1, LEFT + LEFT)  # a double press
        tab.await_pair(2)
        assert answers_in("run") == {1: "left"}
        assert tab.run("return [left, right].map((clip) => clip.naturalWidth)") == [360, 360]
        assert tab.text("run") == NAME

        tab.answer(2, RIGHT)
        tab.await_pair(3)
        tab.press("u")
        tab.await_pair(2)
        assert answers_in("run") == {1: "left"}
        browser.refresh()
        tab.answer(2, DOWN)

        stale = Tab(browser, run.link)
        stale.await_pair(3)
        stale.run("const usual = fetch; window.fetch = (to, how) => how ? usual(to, how) : new Promise(() => {})")
        tab.answer(3, "S")
        stale.answer(3, RIGHT)
        assert "did not count" in stale.text("notice")
        for number in (4, 5, 6):
            tab.answer(number, RIGHT)
        tab.await_pair(7)
        wait_for(lambda: "Waiting for you" in tab.text("training") and "%" in tab.text("accuracy"))
        assert "Training waits at step" in Path("stderr").read_text()
        assert tab.text("labels") == "6 of 12"
        assert tab.run("return latest.naturalWidth") == 360
        assert tab.fits(360, 640, "narrow.png")
        assert tab.fits(1100, 620, "wide.png")
        assert [entry for entry in browser.get_log("browser") if "409" not in entry["message"]] == []
        seventh = Path("run/labels/000007-left.webp").read_bytes()
        run.kill()
        wait_for(lambda: tab.text("training") == "Not running")

    given = {1: "left", 2: "equal", 3: "skip", 4: "right", 5: "right", 6: "right"}
    assert answers_in("run") == given
    with command("--resume", "run") as run:
        tab = Tab(browser, run.link)
        for number in range(7, 13):
            tab.answer(number, LEFT)
        assert run.wait(120) == 0
    assert Path("run/labels/000007-left.webp").read_bytes() == seventh
    assert answers_in("run") == given | dict.fromkeys(range(7, 13), "left")
    assert last_logged("run", "reward/preferences/labels") == 12
    assert last_logged("run", "env_step") == 1500
