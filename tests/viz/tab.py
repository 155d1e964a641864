"""A browser tab on the dashboard, and what its charts hold."""

from urllib.parse import urlsplit

from waiting import wait_for

# Not `get_model_by_name`, which also finds the charts that have left the page.
MODEL = """(name) => window.Bokeh?.documents[0]?.roots()
    .flatMap((root) => [...root.references()]).find((model) => model.name === name)"""


class Tab:
    def __init__(self, browser):
        self.page = browser.new_page(viewport={"width": 1440, "height": 1000})
        self.page.set_default_timeout(60_000)
        self.errors, self.hosts = [], set()
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda line: "Error rendering" in line.text and self.errors.append(line.text))
        self.page.on("request", lambda request: self.hosts.add(urlsplit(request.url).hostname))

    def open(self, url):
        self.page.goto(url)
        self.page.wait_for_function("window.Bokeh?.documents[0]?.is_idle")

    def sees(self, text):
        self.page.get_by_text(text).filter(visible=True).first.wait_for()

    def button(self, label):
        return self.page.get_by_role("button", name=label, exact=True)

    def rows(self, part, chart):
        """The rows of a chart's lines, plans, dots, gaps or marks, as the browser has them."""
        columns = self.page.evaluate(
            f"""(name) => Object.fromEntries(Object.entries(({MODEL})(name)?.data ?? {{}}).map(
                ([key, column]) => [key, Array.from(column, (cell) => cell?.buffer ? Array.from(cell) : cell)]))""",
            f"{part} of {chart}",
        )
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def line(self, chart, label="train, unsmoothed"):
        """Its values by x, or nothing while there is no such line."""
        lines = [line for line in self.rows("lines", chart) if line["label"] == label]
        return dict(zip(lines[0]["xs"], lines[0]["ys"], strict=True)) if lines else {}

    def range(self, chart, axis="x"):
        script = f"(name) => {{ const range = ({MODEL})(name).{axis}_range; return [range.start, range.end] }}"
        return self.page.evaluate(script, chart)

    def point(self, chart, x):
        """Where on the screen a chart has `x`, halfway up."""
        return self.page.evaluate(
            f"""([name, x]) => {{
                const view = Bokeh.index.find_one(({MODEL})(name))
                view.el.scrollIntoView({{block: "center"}})
                const box = view.el.getBoundingClientRect()
                return [box.left + view.frame.x_scale.compute(x), box.top + box.height / 2]
            }}""",
            [chart, x],
        )

    def zoom(self, chart, start, end):
        before = self.range(chart)
        self.page.mouse.move(*self.point(chart, start))
        self.page.mouse.down()
        x, y = self.point(chart, end)
        self.page.mouse.move(x, y + 20, steps=4)
        self.page.mouse.up()
        wait_for(lambda: self.range(chart) != before)

    def tooltip(self, chart, x):
        self.page.mouse.move(*self.point(chart, x), steps=2)
        return self.page.locator("#tip").inner_text()
