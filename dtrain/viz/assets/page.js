// What must happen in the browser: tick labels, the tooltip, linked zoom and coming back after a restart.
const dtrain = {
  pointer: { x: 0, y: 0 },

  number(value, digits = 4) {
    const size = Math.abs(value)
    if (size !== 0 && (size < 1e-3 || size >= 1e12)) return value.toExponential(digits - 1).replace(/\.?0+e/, "e")
    return size >= 1e4 && (Number.isInteger(value) || size >= 10 ** digits)
      ? Math.round(value).toLocaleString("en")
      : String(+value.toPrecision(digits))
  },

  tick(value) {
    const size = Math.abs(value)
    if (size >= 1e6 && size < 1e9 && value % 1e4 === 0) return `${value / 1e6}M`
    if (size >= 1e3 && size < 1e6 && value % 100 === 0) return `${value / 1e3}k`
    return dtrain.number(value, 6)
  },

  duration(seconds) {
    const parts = [[seconds / 3600, "h"], [(seconds % 3600) / 60, "m"]].map(([count, unit]) => [Math.trunc(count), unit])
    parts.push([+(seconds % 60).toFixed(2), "s"])
    return parts.filter(([count]) => count).map((part) => part.join("")).join(" ") || "0"
  },

  zoom(ranges, start, end) {
    for (const range of ranges) range.setv({ start, end })
  },

  unzoom(ranges) {
    for (const range of ranges) range.setv({ start: range.reset_start, end: range.reset_end })
  },

  hover({ curves, gaps, marks, range, byTime }, x) {
    const reach = (range.end - range.start) / 60
    const place = (at) => (byTime ? dtrain.duration(at) : `step ${Math.round(at).toLocaleString("en")}`)
    const nearest = (xs) => xs.reduce((best, at, i) => (Math.abs(at - x) < Math.abs(xs[best] - x) ? i : best), 0)
    const rows = []
    for (const { data } of curves) {
      data.xs.forEach((xs, line) => {
        const i = nearest(xs)
        const y = data.ys[line][i]
        if (data.label[line] && !isNaN(y) && x > xs[0] - reach && x < xs.at(-1) + reach)
          rows.push([data.color[line], data.label[line], dtrain.number(y), place(xs[i])])
      })
    }
    const gap = nearest(gaps.data.x)
    if (Math.abs(gaps.data.x[gap] - x) < reach)
      rows.push([gaps.data.color[gap], "off the axis", gaps.data.label[gap], place(gaps.data.x[gap])])
    marks.data.x.forEach((at, i) => {
      if (Math.abs(at - x) < reach) rows.push([marks.data.color[i], marks.data.label[i], "", place(at)])
    })
    dtrain.showTip(x < range.start || x > range.end ? [] : rows.slice(0, 24))
  },

  unhover() {
    dtrain.showTip([])
  },

  showTip(rows) {
    const element = (tag, textContent = "") => Object.assign(document.createElement(tag), { textContent })
    const tip = document.getElementById("tip")
    tip.replaceChildren(...rows.map(([color, label, value, place]) => {
      const [row, swatch] = [element("div"), element("i")]
      swatch.style.background = color
      row.append(swatch, element("span", label), element("b", value), element("small", place))
      return row
    }))
    tip.hidden = rows.length === 0
    const { x, y } = dtrain.pointer
    tip.style.left = `${x + tip.offsetWidth + 32 < innerWidth ? x + 16 : x - tip.offsetWidth - 16}px`
    tip.style.top = `${Math.min(y + 16, innerHeight - tip.offsetHeight - 8)}px`
  },

  async awaitServer() {
    document.getElementById("offline").hidden = false
    document.getElementById("steering").inert = true
    do await new Promise((resolve) => setTimeout(resolve, 1000))
    while (!(await fetch(`metadata${location.search}`).catch(() => null))?.ok)
    location.reload()
  },
}

addEventListener("pointermove", (event) => (dtrain.pointer = { x: event.clientX, y: event.clientY }), true)
