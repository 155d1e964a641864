// The keys of a chart that has the focus. They do what the pointer does: read values, and zoom.

const CHART_KEYS_HELP = "Arrows read the values, + and - zoom, Shift with an arrow pans, and Escape goes back."
const CURSOR_STRIDES = 50 // across a chart whose points lie closer than that
const PAN_SHARE = 0.25 // of the range in view

function pressKeyOnChart(chart, event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key]
  if (direction && event.shiftKey) pan(direction)
  else if (direction) moveCursor(chart, direction)
  else if (event.key === "Home") putCursor(chart, xsInView(chart)[0])
  else if (event.key === "End") putCursor(chart, xsInView(chart).at(-1))
  else if (event.key === "+" || event.key === "=") zoomBy(chart, 0.5)
  else if (event.key === "-") zoomBy(chart, 2)
  else if (event.key === "Escape") resetZoom()
  else return
  event.preventDefault()
}

// The x of each point that the tooltip can show, in order.
function xsInView(chart) {
  const xs = chart.lines.filter(({ label }) => label).flatMap((line) => [...line.xs])
  return xs.filter((x) => x >= chart.from && x <= chart.to).sort((a, b) => a - b)
}

// The first press shows the first or the last point, and each further one goes on to another.
function moveCursor(chart, direction) {
  const xs = direction > 0 ? xsInView(chart) : xsInView(chart).reverse()
  const stride = (chart.to - chart.from) / CURSOR_STRIDES
  const next = xs.find((x) => chart.cursor === null || (x - chart.cursor) * direction >= stride)
  putCursor(chart, next ?? xs.at(-1))
}

function putCursor(chart, x) {
  if (x === undefined) return
  chart.cursor = x
  const { left, top } = chart.element.getBoundingClientRect()
  chart.showValuesAt(x, { clientX: left + chart.xToPixel(x), clientY: top })
}

// Zooms about the cursor, or else the middle. To zoom out beyond the whole chart ends the zoom.
function zoomBy(chart, factor) {
  const [from, to] = zoomOf(view) ?? [chart.from, chart.to]
  const center = clamp(chart.cursor ?? (from + to) / 2, from, to)
  const range = [from, to].map((x) => center + (x - center) * factor)
  if (range[1] - range[0] >= wholeRange()) resetZoom()
  else if (range[1] - range[0] > 1e-6 * wholeRange()) showRange(range)
}

function pan(direction) {
  const zoom = zoomOf(view)
  if (zoom) showRange(zoom.map((x) => x + direction * PAN_SHARE * (zoom[1] - zoom[0])))
}

function wholeRange() {
  return JSON.parse(parts.get("x axis")).planned
}

// Zooms to a range, which is moved back to where the runs have steps if it reaches beyond.
function showRange([from, to]) {
  const shift = Math.max(-from, Math.min(wholeRange() - to, 0))
  showTooltip([])
  zoomTo([from, to].map((x) => Number((x + shift).toPrecision(12))))
}
