"""A reader of the page in headless Chromium, who clicks, drags and types, and sees only what the page shows."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys

from playwright.sync_api import sync_playwright

# Without these, Chromium contacts its maker's services.
FLAGS = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)
BROWSER = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
_SETTLED = """async () => {
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  for (let idle = 0; idle < 2; idle = document.body.getAttribute("aria-busy") === "false" ? idle + 1 : 0) await frame();
}"""


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=FLAGS.split())
        yield browser
        browser.close()


@contextlib.contextmanager
def serving(*arguments):
    """Runs `jaxlog serve`, and gives its address and its process."""
    command = [sys.executable, "-m", "jaxlog_tracking.cli", "serve", *map(os.fspath, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http\S+", process.stdout.readline())[0], process
        finally:
            process.send_signal(signal.SIGINT)


class Reader:
    """`troubles` collects the page's errors, and its requests to anywhere but its own address."""

    def __init__(self, browser):
        self.page, self.troubles, self._own = browser.new_page(has_touch=True), [], ""
        self.page.set_default_timeout(60_000)
        self.page.on("pageerror", self.troubles.append)
        # The browser reports each refusal of the server, and a question with a wrong condition is one.
        self.page.on("console", lambda said: "status of 400" in said.text or self.troubles.append(said.text))
        self.page.on(
            "request",
            lambda sent: sent.url.startswith((self._own, "data:")) or self.troubles.append(sent.url),
        )

    def open(self, url, view="", width=1400, height=900):
        self.page.goto("about:blank")
        self._own = url.partition("?")[0]
        self.page.set_viewport_size({"width": width, "height": height})
        self.page.goto(f"{url}#{view}")
        return self.settle()

    def settle(self):
        self.page.evaluate(_SETTLED)
        return self

    def type(self, selector, text):
        self.page.fill(selector, text[:-1])
        self.page.press(selector, "End")
        self.page.keyboard.type(text[-1:])
        return self.settle()

    def click(self, selector):
        self.page.click(selector)
        return self.settle()

    def choose(self, selector, option):
        self.page.select_option(selector, option)
        return self.settle()

    def texts(self, selector):
        return self.page.locator(selector).evaluate_all(
            "nodes => nodes.filter((node) => node.checkVisibility()).map((node) => node.innerText)"
        )

    def column(self, title):
        """The cells of the table under a heading."""
        at = self.texts("#table th button:first-child").index(title)
        return self.texts(f"#table td:nth-child({at + 1})")

    def card(self, title, within="main"):
        """The first card with this title, in view and loaded."""
        card = (
            self.page.locator(f"{within} figure").filter(has=self.page.get_by_title(title, exact=True)).first
        )
        card.evaluate("node => node.scrollIntoView({ block: 'center' })")
        self.settle()
        return card

    def chart(self, title, within="main"):
        return Chart(self, self.card(title, within))


class Chart:
    def __init__(self, reader, card):
        self._reader, self._page, self.card, self.canvas = reader, reader.page, card, card.locator("canvas")

    @property
    def ranges(self):
        """The ends of the vertical axis and of the horizontal one, as a screen reader is told them."""
        found = re.search(
            r": (\S+) to (\S+), over .* (\S+) to (\S+)\. Arrow", self.canvas.get_attribute("aria-label")
        )
        low, high, first, last = map(float, found.groups())
        return (low, high), (first, last)

    @property
    def note(self):
        return re.sub("[\u2068\u2069]", "", self.card.locator("> .note").inner_text())

    @property
    def readout(self):
        return self.card.locator(".readout").inner_text().splitlines()

    def pixel(self, across, up=0.5):
        """The place in the window at these shares of the chart's width and height."""
        box = self.canvas.bounding_box()
        return box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"]

    def colour(self, across, up=0.5):
        return self.canvas.evaluate(
            "(canvas, [x, y]) => { const copy = new OffscreenCanvas(1, 1).getContext('2d');"
            "copy.drawImage(canvas, -Math.round(x * canvas.width), -Math.round((1 - y) * canvas.height));"
            "return [...copy.getImageData(0, 0, 1, 1).data] }",
            [across, up],
        )

    def hover(self, across, up=0.5):
        self._page.mouse.move(*self.pixel(across, up))
        return self.readout

    def drag(self, start, end):
        """Each is a share of the width, or a pair of shares."""
        start, end = ((each,) if isinstance(each, float) else each for each in (start, end))
        self._page.mouse.move(*self.pixel(*start))
        self._page.mouse.down()
        self._page.mouse.move(*self.pixel(*end), steps=2)
        self._page.mouse.up()
        self._reader.settle()

    def press(self, *keys):
        for key in keys:
            self.canvas.press(key)
            if key in ("+", "-", "0", "Enter") or "Shift" in key:
                self._reader.settle()
        return self.readout
