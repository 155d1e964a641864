"""A browser tab on the dashboard, and what it shows."""

from urllib.parse import urlsplit

from support.waiting import wait_for

PLOT = "[...charts.values()].find(({title}) => title === name)?.plot"


class Tab:
    def __init__(self, browser):
        self.page = browser.new_page()
        self.page.set_default_timeout(60_000)
        self.errors, self.hosts = [], set()
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("console", lambda line: "Error rendering" in line.text and self.errors.append(line.text))
        self.page.on("request", lambda request: self.hosts.add(urlsplit(request.url).hostname))

    def open(self, url):
        self.page.goto("about:blank")  # or an address that differs only after # would not load anew
        self.page.goto(url)
        self.page.locator(".summary").wait_for()

    def sees(self, text):
        self.page.get_by_text(text).filter(visible=True).first.wait_for()

    def loses(self, text):
        wait_for(lambda: not self.page.get_by_text(text).filter(visible=True).count())

    def button(self, label):
        return self.page.get_by_role("button", name=label, exact=True)

    @property
    def rate(self):
        return self.page.get_by_placeholder("Learning rate")

    @property
    def focus_menu(self):
        return self.page.get_by_role("combobox", name="Run")

    def tile(self, label):
        return self.page.locator(".tile", has_text=label).locator("b").inner_text()

    def table(self):
        """The table of runs, as a dict for each row."""
        header, *rows = self.page.evaluate(
            """[...document.querySelectorAll(".runs tr")]
                .map((row) => [...row.cells].slice(1).map((cell) => cell.innerText.trim()))"""
        ) or [[]]
        return [dict(zip(header, row, strict=True)) for row in rows]

    def listed(self):
        return [row["run"] for row in self.table()]

    def pick(self, label):
        self.page.get_by_role("checkbox", name=label, exact=True).click()

    def rows(self, layer, chart):
        """The rows of a layer of a chart's Bokeh plot. On a log axis, each y is a power of ten."""
        columns = self.page.evaluate(
            f"""([layer, name]) => Object.entries(
                {PLOT}?.renderers.find(({{name}}) => name === layer).data_source.data ?? {{}}
            ).map(([key, column]) => [key, column.map((cell) => cell?.buffer ? Array.from(cell) : cell)])""",
            [layer, chart],
        )
        names, cells = [name for name, _ in columns], [column for _, column in columns]
        return [dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True)]

    def line(self, chart, label="train, unsmoothed"):
        """Its values by x, or nothing while there is no such line."""
        lines = [line for line in self.rows("lines", chart) if line["label"] == label]
        return dict(zip(lines[0]["xs"], lines[0]["values"], strict=True)) if lines else {}

    def drawn(self, chart="train loss"):
        return {line["label"] for line in self.rows("lines", chart)} - {""}

    def points(self, chart, marker):
        return [point for point in self.rows("points", chart) if point["marker"] == marker]

    def range(self, chart, axis="x"):
        return self.page.evaluate(f"(name) => ['start', 'end'].map((end) => {PLOT}.{axis}_range[end])", chart)

    def place(self, chart, x):
        """Where on the screen Bokeh has painted `x`, halfway up the chart."""
        self.page.locator(f'.chart[data-key="{chart}"]').evaluate("(card) => card.scrollIntoView({block: 'center'})")
        script = f"""([name, x]) => {{
            const view = Bokeh.index.find_one({PLOT})
            if (!view?.is_idle || !view.frame.bbox.width) return null
            const box = view.el.getBoundingClientRect()
            return [box.left + view.frame.x_scale.compute(x), box.top + box.height / 2]
        }}"""
        return wait_for(lambda: self.page.evaluate(script, [chart, x]))

    def zoom(self, chart, start, end):
        self.page.mouse.move(*self.place(chart, start))
        self.page.mouse.down()
        self.page.mouse.move(*self.place(chart, end), steps=2)
        self.page.mouse.up()

    def tooltip(self, chart, x):
        self.page.mouse.move(*self.place(chart, x), steps=2)
        return self.page.locator("#tip").inner_text()
