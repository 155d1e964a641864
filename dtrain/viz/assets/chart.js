// Drawing the server's lines on Bokeh plots: fitting the axes, zooming, and the tooltip.

const GREY = "#8a92a3"
const RED = "#e5484d"
const CAPTION_PIXELS = 13
const DRAG_PIXELS = 4
const STROKES = {
  abandoned: { width: 1, alpha: 0.6 },
  raw: { width: 1, alpha: 0.22 },
  planned: { width: 1.75, alpha: 0.75 },
  main: { width: 1.75, alpha: 1 },
  dotted: { width: 1.75, alpha: 1 },
}

const charts = new Map() // by the element that holds each
const spareCharts = []
let dragging = false

// `frameView` is the view that the parts were made for. Until they cover the present one, the old picture stays.
function drawCharts(plots, frameView) {
  for (const [holder, chart] of charts) {
    if (holder.isConnected) continue
    charts.delete(holder)
    spareCharts.push(chart)
  }
  for (const holder of document.querySelectorAll("[data-chart]"))
    if (!charts.has(holder)) charts.set(holder, (spareCharts.pop() ?? new Chart(plots[charts.size])).moveTo(holder))
  const [wanted, had] = [zoomOf(view), zoomOf(frameView)]
  const covered = !had || (wanted && had[0] <= wanted[0] && wanted[1] <= had[1])
  if (dragging || !covered || view.get("axis") !== frameView.get("axis")) return
  const xAxis = JSON.parse(parts.get("x axis"))
  for (const chart of charts.values()) chart.draw(xAxis)
}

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

// Owns one Bokeh plot. It is painted only while it is on or near the screen.
class Chart {
  constructor(plot) {
    this.plot = plot
    this.element = newElement("div", { className: "surface" })
    this.drawnFrom = []
    this.lines = this.marks = []
    const nearScreen = new IntersectionObserver((entries) => this.setVisible(entries.at(-1).isIntersecting), { rootMargin: "100px" })
    nearScreen.observe(this.element)
    this.element.addEventListener("pointerdown", (event) => event.button === 0 && this.drag(event))
    this.element.addEventListener("pointermove", (event) => this.hover(event))
    this.element.addEventListener("pointerleave", () => showTip([]))
    this.element.addEventListener("dblclick", () => zoomTo())
  }

  moveTo(holder) {
    holder.append(this.element)
    this.drawnFrom = []
    return this
  }

  setVisible(visible) {
    this.plot.hold_render = !visible
    if (visible) this.built ??= Bokeh.index.build_view(this.plot).then((built) => (this.plotView = built).build(this.element))
  }

  // Between the axes, in pixels. Long labels on the y axis make it narrower.
  get area() {
    const { min_border_left: left, min_border_right: right } = this.plot
    const painted = this.plotView?.frame.bbox
    return { left: painted?.left || left, width: this.outerWidth - (painted?.left || left) - right }
  }

  draw({ done, planned, marks }) {
    const holder = this.element.parentElement
    const spec = JSON.parse(holder.dataset.chart)
    const end = spec.planned ? planned : done
    const [from, to] = zoomOf(view) ?? [-0.01 * end, 1.015 * end || 1]
    const scale = spec.scale === "loss" ? (view.get("loss") === "log" ? "log" : "linear") : spec.scale
    const traces = spec.traces.map((name) => parts.get(name))
    if (!spec.marked) marks = []
    const inputs = [from, to, scale, view.get("outliers"), view.get("axis"), this.element.clientWidth, JSON.stringify(marks), ...traces]
    if (inputs.length === this.drawnFrom.length && inputs.every((input, index) => input === this.drawnFrom[index])) return
    this.drawnFrom = inputs

    Object.assign(this, { title: spec.title, scale, from, to, lines: traces.flatMap(decodeLines) })
    this.marks = marks.filter((mark) => this.lines.some(({ run }) => run === mark.run))
    this.outerWidth = this.element.clientWidth
    holder.parentElement.dataset.roles = this.lines.map(({ role }) => role).join(" ")
    this.fitAxes()
    this.drawLines()
    this.fill("marks", this.marks)
    this.fill("points", [...this.dots(), ...this.strays(), ...this.flags()])
    this.fill("captions", spec.planned ? this.captions() : [])
  }

  hasPlace(value) {
    return isFinite(value) && (this.scale !== "log" || value > 0)
  }

  // Far outside the plot is as good as a little, and a canvas cannot draw to 1e30.
  y(value) {
    if (!this.hasPlace(value)) return NaN
    const reach = 1000 * (this.high - this.low)
    return Math.max(this.low - reach, Math.min(this.scale === "log" ? Math.log10(value) : value, this.high + reach))
  }

  atHeight(share) {
    return this.low + share * (this.high - this.low)
  }

  fitAxes() {
    const inView = this.lines.map(({ xs, values, ...line }) => {
      const crosses = (index) => (xs[index + 1] ?? xs[index]) >= this.from && (xs[index - 1] ?? xs[index]) <= this.to
      const inside = (index) => xs[index] >= this.from && xs[index] <= this.to
      const counts = xs.filter((_, index) => inside(index)).length < 3 ? crosses : inside
      values = values.filter((value, index) => this.hasPlace(value) && counts(index))
      // On a log axis, the last steps of a ramp to zero would flatten all the rest.
      return { ...line, values: line.role === "planned" ? values.sort().subarray(values.length / 30) : values }
    })
    const all = this.scale === "from-zero" || view.has("outliers")
    const [low, high] = extentOf(all ? inView.map(({ values }) => values) : bulkOf(inView, this.scale), this.scale)
    Object.assign(this, { low, high })
    const { x_range, y_range, below, left } = this.plot
    x_range.setv({ start: this.from, end: this.to })
    y_range.setv({ start: low, end: high })
    if (view.get("axis") === "time") setTicks(below[0], timeTicks(this.from, this.to), formatDuration)
    else setTicks(below[0], linearTicks(this.from, this.to, { least: 1 }), formatTick)
    if (this.scale === "log") setTicks(left[0], logTicks(low, high), (power) => formatTick(+(10 ** power).toPrecision(3)))
    else setTicks(left[0], linearTicks(low, high), formatTick)
  }

  drawLines() {
    const rows = this.lines.map((line) => ({ ...line, ...STROKES[line.role], ys: line.values.map((value) => this.y(value)) }))
    const having = (...roles) => roles.flatMap((role) => rows.filter((row) => row.role === role))
    this.fill("bands", having("band"))
    this.fill("plans", having("planned"))
    this.fill("lines", having("abandoned", "raw", "main", "dotted"))
  }

  dots() {
    return this.lines
      .filter(({ role, xs }) => role === "dotted" || (role === "main" && xs.length === 1))
      .flatMap(({ xs, values, color }) => Array.from(xs, (x, index) => ({ x, y: this.y(values[index]), color, marker: "circle", size: 4 })))
  }

  // Values that the axis does not hold, at its edge: a cross if it has no place for them, or else an arrowhead.
  strays() {
    const rows = new Map()
    for (const { role, xs, values, color } of this.lines) {
      if (role === "planned" || role === "band") continue
      values.forEach((value, index) => {
        const y = this.y(value)
        if (y >= this.low && y <= this.high) return
        const above = isNaN(y) ? !(value <= 0) : y > this.high
        const look = isNaN(y) ? { marker: "x", color: isFinite(value) ? GREY : RED } : { marker: above ? "triangle" : "inverted_triangle", color }
        const spot = `${look.marker} ${look.color} ${Math.round(this.pixel(xs[index]) / 12)}`
        if (!rows.has(spot)) rows.set(spot, { x: xs[index], y: this.atHeight(above ? 0.97 : 0.03), size: 6, value, ...look })
      })
    }
    return (this.strayPoints = [...rows.values()])
  }

  flags() {
    return this.marks.map(({ x, color }) => ({ x, y: this.atHeight(0.98), color, marker: "diamond", size: 8 }))
  }

  // Of those that would overprint, the last is written.
  captions() {
    const rows = []
    for (const { x, color, label } of this.marks.filter(({ caption }) => caption).reverse())
      if (!rows.length || this.pixel(rows.at(-1).x) - this.pixel(x) >= CAPTION_PIXELS)
        rows.push({ x, y: this.atHeight(0.03), color, text: label.slice(0, 24) })
    return rows
  }

  fill(layer, rows) {
    const source = this.plot.renderers.find(({ name }) => name === layer).data_source
    source.name = `${layer} of ${this.title}`
    if (!rows.length && !source.length) return
    const columns = new Set([...source.columns(), ...rows.flatMap(Object.keys)])
    const data = Object.fromEntries([...columns].map((column) => [column, rows.map((row) => row[column])]))
    source.setv({ data }, { check_eq: false })
  }

  pixel(x) {
    return this.area.left + ((x - this.from) / (this.to - this.from)) * this.area.width
  }

  xAt({ clientX }) {
    const share = (clientX - this.element.getBoundingClientRect().left - this.area.left) / this.area.width
    return this.from + Math.max(0, Math.min(share, 1)) * (this.to - this.from)
  }

  // The charts hold still until the button is let go.
  drag(down) {
    const selection = newElement("div", { className: "selection" })
    const span = (event) => [this.xAt(down), this.xAt(event)].sort((a, b) => a - b)
    const ended = new AbortController()
    const listen = (type, listener) => addEventListener(type, listener, { signal: ended.signal })
    const end = (event) => {
      ended.abort()
      selection.remove()
      dragging = false
      const [from, to] = span(event)
      const meant = event.type === "pointerup" && this.pixel(to) - this.pixel(from) >= DRAG_PIXELS
      meant && to - from > 1e-9 * Math.abs(to) ? zoomTo([from, to].map((x) => +x.toPrecision(12))) : choose({})
    }
    dragging = true
    this.element.append(selection)
    listen("pointermove", (event) => {
      const [left, right] = span(event).map((x) => this.pixel(x))
      Object.assign(selection.style, { left: `${left}px`, width: `${right - left}px` })
    })
    listen("pointerup", end)
    listen("pointercancel", end)
  }

  hover(event) {
    const [x, reach] = [this.xAt(event), (this.to - this.from) / 60]
    const place = (at) => (view.get("axis") === "time" ? formatDuration(at) : `step ${Math.round(at).toLocaleString("en")}`)
    const rows = []
    for (const { xs, values, color, label } of this.lines) {
      const index = nearestIndex(xs, x)
      if (label && x > xs[0] - reach && x < xs.at(-1) + reach) rows.push([color, label, formatNumber(values[index]), place(xs[index])])
    }
    for (const stray of this.strayPoints ?? [])
      if (Math.abs(stray.x - x) < reach / 2) rows.push([stray.color, "off the axis", formatNumber(stray.value), place(stray.x)])
    for (const mark of this.marks) if (Math.abs(mark.x - x) < reach) rows.push([mark.color, mark.label, "", place(mark.x)])
    showTip(rows.slice(0, 24), event, x)
  }
}

function setTicks(axis, ticks, format) {
  axis.ticker.ticks = ticks
  axis.major_label_overrides = new Map(ticks.map((tick) => [tick, format(tick)]))
}

// With a line at `x` through every chart.
function showTip(rows, pointer, x) {
  for (const chart of charts.values())
    chart.element.style.setProperty("--cursor", x >= chart.from && x <= chart.to ? `${chart.pixel(x)}px` : "-9px")
  const tip = document.getElementById("tip")
  tip.replaceChildren(...rows.map(([color, ...words]) => {
    const row = newElement("div", { style: `--run: ${color}` })
    row.append(...["span", "b", "small"].map((tag, index) => newElement(tag, { textContent: words[index] })))
    return row
  }))
  tip.hidden = rows.length === 0
  if (tip.hidden) return
  const { clientX, clientY } = pointer
  tip.style.left = `${clientX + tip.offsetWidth + 32 < innerWidth ? clientX + 16 : clientX - tip.offsetWidth - 16}px`
  tip.style.top = `${Math.min(clientY + 16, innerHeight - tip.offsetHeight - 8)}px`
}
