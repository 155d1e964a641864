// Drawing the server's lines on Bokeh plots: fitting the axes, zooming, and the tooltip.

const GREY = "#8a92a3"
const RED = "#e5484d"
const CAPTION_PIXELS = 13 // the least distance between two captions
const MAX_CAPTION_LENGTH = 24
const OFF_AXIS_PIXELS = 12 // each stretch of this width gets one marker of a kind for the values off the axis
const MIN_DRAG_PIXELS = 4 // a shorter drag is no zoom
const MAX_TOOLTIP_ROWS = 24
const LINE_STYLES = {
  abandoned: { width: 1, alpha: 0.6 },
  raw: { width: 1, alpha: 0.22 },
  planned: { width: 1.75, alpha: 0.75 },
  main: { width: 1.75, alpha: 1 },
  dotted: { width: 1.75, alpha: 1 },
}

const charts = new Map() // by the element that contains each
const spareCharts = [] // those whose containers have gone
let dragging = false

// `frameView` is the view that the parts were made for. Until they cover the present one, the old picture stays.
function drawCharts(plots, frameView) {
  attachCharts(plots)
  if (dragging || !coversView(frameView)) return
  const xAxis = JSON.parse(parts.get("x axis"))
  for (const chart of charts.values()) chart.draw(xAxis)
}

// Gives each [data-chart] element a chart, reusing the spare ones first.
function attachCharts(plots) {
  for (const [container, chart] of charts) {
    if (container.isConnected) continue
    charts.delete(container)
    spareCharts.push(chart)
  }
  for (const container of document.querySelectorAll("[data-chart]")) {
    if (charts.has(container)) continue
    const chart = spareCharts.pop() ?? new Chart(plots[charts.size])
    chart.moveTo(container)
    charts.set(container, chart)
  }
}

// Whether the lines that were made for `frameView` have the present view's x axis, and all of its range.
function coversView(frameView) {
  if (view.get("axis") !== frameView.get("axis")) return false
  const available = zoomOf(frameView)
  if (!available) return true
  const wanted = zoomOf(view)
  return wanted !== null && available[0] <= wanted[0] && wanted[1] <= available[1]
}

// The inverse of Line.encode in parts/lines.py.
function decodeLines(part) {
  return JSON.parse(part).map(({ points, ...line }) => {
    const text = atob(points)
    const bytes = new Uint8Array(text.length)
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index)
    const numbers = new Float64Array(bytes.buffer)
    return { ...line, xs: numbers.subarray(0, numbers.length / 2), values: numbers.subarray(numbers.length / 2) }
  })
}

const newElement = (tag, properties = {}) => Object.assign(document.createElement(tag), properties)
const arraysEqual = (a, b) => a.length === b.length && a.every((item, index) => item === b[index])

// One Bokeh plot, with its zooming and tooltip. It is painted only while it is on or near the screen.
// `from` and `to` are the ends of the x axis, and `low` and `high` those of the y axis.
// Bokeh's y axis is always linear: on a log scale, a value's y is its exponent of ten.
class Chart {
  constructor(plot) {
    this.plot = plot
    this.element = newElement("div", { className: "surface", tabIndex: 0 })
    this.element.setAttribute("role", "application")
    this.lastInputs = [] // what the picture was last drawn from
    this.lines = []
    this.marks = []
    this.offAxisPoints = []
    this.cursor = null // the x that the keys have moved to
    const onVisibilityChange = (entries) => this.setVisible(entries.at(-1).isIntersecting)
    new IntersectionObserver(onVisibilityChange, { rootMargin: "100px" }).observe(this.element)
    this.element.addEventListener("pointerdown", (event) => {
      if (event.button === 0) this.startDrag(event)
    })
    this.element.addEventListener("pointermove", (event) => this.showValuesAt(this.xAtPointer(event), event))
    this.element.addEventListener("pointerleave", () => showTooltip([]))
    this.element.addEventListener("dblclick", () => resetZoom())
    this.element.addEventListener("keydown", (event) => pressKeyOnChart(this, event))
    this.element.addEventListener("blur", () => {
      this.cursor = null
      showTooltip([])
    })
  }

  moveTo(container) {
    container.append(this.element)
    this.lastInputs = []
  }

  setVisible(visible) {
    this.plot.hold_render = !visible
    if (!visible || this.built) return
    this.built = Bokeh.index.build_view(this.plot).then((plotView) => {
      this.plotView = plotView
      plotView.el.inert = true // or Bokeh's canvas would take the focus, and do nothing with it
      return plotView.build(this.element)
    })
  }

  // The area between the axes, in pixels. Long labels on the y axis make it narrower.
  get plotArea() {
    const left = this.plotView?.frame.bbox?.left || this.plot.min_border_left
    return { left, width: this.outerWidth - left - this.plot.min_border_right }
  }

  // Draws the chart, unless nothing that it depends on has changed. `xAxis` is from parts/lines.py.
  draw(xAxis) {
    const container = this.element.parentElement
    const spec = JSON.parse(container.dataset.chart)
    const end = spec.planned ? xAxis.planned : xAxis.done
    const [from, to] = zoomOf(view) ?? [-0.01 * end, 1.015 * end || 1]
    const lossScale = view.get("loss") === "log" ? "log" : "linear"
    const scale = spec.scale === "loss" ? lossScale : spec.scale
    const traces = spec.traces.map((name) => parts.get(name))
    const marks = spec.marked ? xAxis.marks : []
    const width = this.element.clientWidth
    const inputs = [from, to, scale, view.get("outliers"), view.get("axis"), width, JSON.stringify(marks), ...traces]
    if (arraysEqual(inputs, this.lastInputs)) return
    this.lastInputs = inputs

    this.title = spec.title
    this.element.setAttribute("aria-label", `Chart of ${spec.title}. ${CHART_KEYS_HELP}`)
    this.scale = scale
    this.from = from
    this.to = to
    this.outerWidth = width
    this.lines = traces.flatMap(decodeLines)
    this.marks = marks.filter((mark) => this.lines.some(({ run }) => run === mark.run))
    // The card's legend has an entry for a role only if some line has that role; see page.css.
    container.parentElement.dataset.roles = this.lines.map(({ role }) => role).join(" ")
    this.fitAxes()
    this.drawLines()
    this.offAxisPoints = this.findOffAxisPoints()
    this.fillLayer("marks", this.marks)
    this.fillLayer("points", [...this.dots(), ...this.offAxisPoints, ...this.markHeads()])
    this.fillLayer("captions", spec.planned ? this.captions() : [])
  }

  isPlottable(value) {
    return isFinite(value) && (this.scale !== "log" || value > 0)
  }

  // A value far outside the plot is clamped, which looks the same, since a canvas cannot draw to 1e30.
  valueToY(value) {
    if (!this.isPlottable(value)) return NaN
    const slack = 1000 * (this.high - this.low)
    return clamp(this.scale === "log" ? Math.log10(value) : value, this.low - slack, this.high + slack)
  }

  // The y at a fraction of the plot's height.
  yAtHeight(fraction) {
    return this.low + fraction * (this.high - this.low)
  }

  xToPixel(x) {
    const { left, width } = this.plotArea
    return left + ((x - this.from) / (this.to - this.from)) * width
  }

  xAtPointer({ clientX }) {
    const { left, width } = this.plotArea
    const fraction = (clientX - this.element.getBoundingClientRect().left - left) / width
    return this.from + clamp(fraction, 0, 1) * (this.to - this.from)
  }

  // The values of a line that the y axis is fitted to. With very few in view, their neighbours count too.
  visibleValues({ xs, values, role }) {
    const isInside = (index) => xs[index] >= this.from && xs[index] <= this.to
    const reachesInside = (index) => (xs[index + 1] ?? xs[index]) >= this.from && (xs[index - 1] ?? xs[index]) <= this.to
    const insideCount = xs.filter((_, index) => isInside(index)).length
    const isVisible = insideCount < 3 ? reachesInside : isInside
    const visible = values.filter((value, index) => this.isPlottable(value) && isVisible(index))
    // On a log axis, the last steps of a ramp to zero would flatten all the rest.
    return role === "planned" ? visible.sort().subarray(visible.length / 30) : visible
  }

  fitAxes() {
    const lines = this.lines.map((line) => ({ run: line.run, role: line.role, values: this.visibleValues(line) }))
    const showsOutliers = this.scale === "from-zero" || view.has("outliers")
    const valueLists = showsOutliers ? lines.map(({ values }) => values) : withoutOutliers(lines, this.scale)
    const [low, high] = axisRange(valueLists, this.scale)
    this.low = low
    this.high = high
    this.plot.x_range.setv({ start: this.from, end: this.to })
    this.plot.y_range.setv({ start: low, end: high })

    const [xAxis] = this.plot.below
    if (view.get("axis") === "time") setTicks(xAxis, timeTicks(this.from, this.to), formatDuration)
    else setTicks(xAxis, linearTicks(this.from, this.to, { minSpacing: 1 }), formatTick)
    const [yAxis] = this.plot.left
    if (this.scale === "log") setTicks(yAxis, logTicks(low, high), formatLogTick)
    else setTicks(yAxis, linearTicks(low, high), formatTick)
  }

  drawLines() {
    const rows = this.lines.map((line) => {
      const ys = line.values.map((value) => this.valueToY(value))
      return { ...line, ...LINE_STYLES[line.role], ys }
    })
    const withRoles = (...roles) => roles.flatMap((role) => rows.filter((row) => row.role === role))
    this.fillLayer("bands", withRoles("band"))
    this.fillLayer("plans", withRoles("planned"))
    this.fillLayer("lines", withRoles("abandoned", "raw", "main", "dotted")) // from the bottom to the top
  }

  // A dot for each point of a dotted line, and for a line of a single point, which would not show otherwise.
  dots() {
    const dottedLines = this.lines.filter(({ role, xs }) => role === "dotted" || (role === "main" && xs.length === 1))
    return dottedLines.flatMap(({ xs, values, color }) =>
      Array.from(xs, (x, index) => ({ x, y: this.valueToY(values[index]), color, marker: "circle", size: 4 })),
    )
  }

  // Markers at the plot's edge for the values off the axis: an arrowhead, or a cross if one is not plottable.
  findOffAxisPoints() {
    const points = new Map()
    for (const { role, xs, values, color } of this.lines) {
      if (role === "planned" || role === "band") continue
      values.forEach((value, index) => {
        const y = this.valueToY(value)
        if (y >= this.low && y <= this.high) return
        let isAbove, style
        if (isNaN(y)) {
          isAbove = isNaN(value) || value > 0
          style = { marker: "x", color: isFinite(value) ? GREY : RED }
        } else {
          isAbove = y > this.high
          style = { marker: isAbove ? "triangle" : "inverted_triangle", color }
        }
        const key = `${style.marker} ${style.color} ${Math.round(this.xToPixel(xs[index]) / OFF_AXIS_PIXELS)}`
        if (points.has(key)) return
        points.set(key, { x: xs[index], y: this.yAtHeight(isAbove ? 0.97 : 0.03), size: 6, value, ...style })
      })
    }
    return [...points.values()]
  }

  // A diamond at the top of each mark's line.
  markHeads() {
    return this.marks.map(({ x, color }) => ({ x, y: this.yAtHeight(0.98), color, marker: "diamond", size: 8 }))
  }

  // The marks' captions. Of those that would overlap, the last is written.
  captions() {
    const rows = []
    for (const { x, color, label } of this.marks.filter(({ caption }) => caption).reverse()) {
      const hasRoom = !rows.length || this.xToPixel(rows.at(-1).x) - this.xToPixel(x) >= CAPTION_PIXELS
      if (hasRoom) rows.push({ x, y: this.yAtHeight(0.03), color, text: shorten(label) })
    }
    return rows
  }

  // Replaces the data of one of the layers that parts/plot.py names.
  fillLayer(layer, rows) {
    const source = this.plot.renderers.find(({ name }) => name === layer).data_source
    source.name = `${layer} of ${this.title}`
    if (!rows.length && !source.length) return
    const columns = new Set([...source.columns(), ...rows.flatMap(Object.keys)])
    const data = Object.fromEntries([...columns].map((column) => [column, rows.map((row) => row[column])]))
    source.setv({ data }, { check_eq: false })
  }

  // Lets the user select a range to zoom to. The charts hold still until the button is released.
  startDrag(downEvent) {
    const selection = newElement("div", { className: "selection" })
    const selectedRange = (event) => [this.xAtPointer(downEvent), this.xAtPointer(event)].sort((a, b) => a - b)
    const listeners = new AbortController()
    const listen = (type, listener) => addEventListener(type, listener, { signal: listeners.signal })
    const endDrag = (event) => {
      listeners.abort()
      selection.remove()
      dragging = false
      const [from, to] = selectedRange(event)
      const isDeliberate = event.type === "pointerup" && this.xToPixel(to) - this.xToPixel(from) >= MIN_DRAG_PIXELS
      const isAboveRounding = to - from > 1e-9 * Math.abs(to)
      if (isDeliberate && isAboveRounding) zoomTo([from, to].map((x) => Number(x.toPrecision(12))))
      else updateView({}) // which draws what came during the drag
    }
    dragging = true
    this.element.append(selection)
    listen("pointermove", (event) => {
      const [left, right] = selectedRange(event).map((x) => this.xToPixel(x))
      selection.style.left = `${left}px`
      selection.style.width = `${right - left}px`
    })
    listen("pointerup", endDrag)
    listen("pointercancel", endDrag)
  }

  // Shows the tooltip, with the lines' values, the off-axis values and the marks near `x`.
  showValuesAt(x, pointer) {
    const tolerance = (this.to - this.from) / 60
    const rows = []
    for (const { xs, values, color, label } of this.lines) {
      if (label && x > xs[0] - tolerance && x < xs.at(-1) + tolerance) {
        const index = nearestIndex(xs, x)
        rows.push({ color, label, value: formatNumber(values[index]), x: xs[index] })
      }
    }
    for (const point of this.offAxisPoints) {
      if (Math.abs(point.x - x) < tolerance / 2) {
        rows.push({ color: point.color, label: "off the axis", value: formatNumber(point.value), x: point.x })
      }
    }
    for (const mark of this.marks) {
      if (Math.abs(mark.x - x) < tolerance) rows.push({ color: mark.color, label: mark.label, value: "", x: mark.x })
    }
    showTooltip(rows.slice(0, MAX_TOOLTIP_ROWS), pointer, x)
  }
}

// A caption loses its middle, since a number that lost its end would read as another.
function shorten(label) {
  if (label.length <= MAX_CAPTION_LENGTH) return label
  const lastWord = label.slice(label.lastIndexOf(" ") + 1)
  const end = lastWord.length < MAX_CAPTION_LENGTH - 6 ? ` ${lastWord}` : ""
  return `${label.slice(0, MAX_CAPTION_LENGTH - end.length - 1)}…${end}`
}

function setTicks(axis, ticks, format) {
  axis.ticker.ticks = ticks
  axis.major_label_overrides = new Map(ticks.map((tick) => [tick, format(tick)]))
}

function formatX(x) {
  return view.get("axis") === "time" ? formatDuration(x) : `step ${Math.round(x).toLocaleString("en")}`
}

// Shows the tooltip beside the pointer, and a cursor line at `x` through every chart. Without rows, hides the tooltip.
function showTooltip(rows, pointer, x) {
  for (const chart of charts.values()) {
    const isInRange = x >= chart.from && x <= chart.to
    chart.element.style.setProperty("--cursor", isInRange ? `${chart.xToPixel(x)}px` : "-9px")
  }
  const tooltip = document.getElementById("tip")
  tooltip.replaceChildren(...rows.map(tooltipRow))
  tooltip.hidden = rows.length === 0
  if (tooltip.hidden) return
  const { clientX, clientY } = pointer
  const fitsOnRight = clientX + tooltip.offsetWidth + 32 < innerWidth
  tooltip.style.left = `${fitsOnRight ? clientX + 16 : clientX - tooltip.offsetWidth - 16}px`
  tooltip.style.top = `${Math.min(clientY + 16, innerHeight - tooltip.offsetHeight - 8)}px`
}

function tooltipRow({ color, label, value, x }) {
  const row = newElement("div", { style: `--run: ${color}` })
  row.append(
    newElement("span", { textContent: label }),
    newElement("b", { textContent: value }),
    newElement("small", { textContent: formatX(x) }),
  )
  return row
}
