// Arithmetic for the charts: formatting numbers, placing ticks, and choosing the range of a y axis.

const TICK_INTERVALS = 6 // on an axis, at most
const DIVERGENCE_FACTOR = { linear: 10, log: 1e4 } // a line that goes so far beyond the typical size has diverged
const HEADROOM_FACTOR = { linear: 1.5, log: 10 } // an axis has room for at least so many times the typical size
const AXIS_MARGIN = 0.08 // at each end, as a fraction of the values' range
const MAX_LINEAR_VALUE = 1e250 // which leaves an axis's arithmetic far from overflow

function formatNumber(value, digits = 4) {
  if (!isFinite(value)) return String(value)
  const size = Math.abs(value)
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return value.toExponential(digits - 1).replace(/\.?0+e/, "e")
  if (size >= 1e4 && (Number.isInteger(value) || size >= 10 ** digits)) return Math.round(value).toLocaleString("en")
  return String(Number(value.toPrecision(digits)))
}

function formatTick(value) {
  const size = Math.abs(value)
  if (size >= 1e6 && size < 1e9 && value % 1e4 === 0) return `${value / 1e6}M`
  if (size >= 1e3 && size < 1e6 && value % 100 === 0) return `${value / 1e3}k`
  return formatNumber(value, 6)
}

function formatLogTick(exponent) {
  return formatTick(Number((10 ** exponent).toPrecision(3)))
}

function formatDuration(seconds) {
  const units = [
    [Math.trunc(seconds / 3600), "h"],
    [Math.trunc((seconds % 3600) / 60), "m"],
    [Number((seconds % 60).toFixed(2)), "s"],
  ]
  return units.filter(([count]) => count).map(([count, unit]) => `${count}${unit}`).join(" ") || "0"
}

function inclusiveRange(first, last, step = 1) {
  return Array.from({ length: Math.floor((last - first) / step) + 1 }, (_, index) => first + index * step)
}

// Ticks at the multiples of a round spacing: one of `factors` times a power of `base`.
function linearTicks(low, high, { minSpacing = 0, base = 10, factors = [1, 2, 5, 10] } = {}) {
  const roughSpacing = Math.max((high - low) / TICK_INTERVALS, minSpacing)
  const unit = base ** Math.floor(Math.log(roughSpacing) / Math.log(base))
  const spacing = unit * (factors.find((factor) => unit * factor >= roughSpacing) ?? base)
  const multiples = inclusiveRange(Math.ceil(low / spacing), Math.floor(high / spacing))
  return multiples.map((multiple) => Number((multiple * spacing).toPrecision(15)))
}

// Ticks at round seconds, minutes or hours. Those that are less than a second apart are decimal.
function timeTicks(low, high) {
  if (high - low > TICK_INTERVALS) return linearTicks(low, high, { base: 60, factors: [1, 2, 5, 10, 15, 30] })
  return linearTicks(low, high)
}

// `low`, `high` and the ticks are exponents of ten.
function logTicks(low, high) {
  const decades = high - low
  return inclusiveRange(Math.floor(low), Math.ceil(high), Math.ceil(decades / TICK_INTERVALS))
    .flatMap((exponent) => logTickDigits(decades).map((digit) => exponent + Math.log10(digit)))
    .filter((tick) => low <= tick && tick <= high)
}

// The leading digits that get a tick in each decade. A short axis needs more.
function logTickDigits(decades) {
  if (decades < 1) return [1, 2, 3, 5]
  if (decades < 2) return [1, 2, 5]
  if (decades < 3) return [1, 3]
  return [1]
}

function nearestIndex(values, target) {
  let nearest = 0
  for (let index = 1; index < values.length; index++) {
    if (Math.abs(values[index] - target) < Math.abs(values[nearest] - target)) nearest = index
  }
  return nearest
}

// Interpolates linearly, and beyond the ends extrapolates.
function interpolate(x, xs, ys) {
  const firstAbove = xs.findIndex((other) => other > x)
  const index = Math.max(firstAbove < 0 ? xs.length - 1 : firstAbove, 1)
  return ys[index - 1] + ((x - xs[index - 1]) * (ys[index] - ys[index - 1])) / (xs[index] - xs[index - 1])
}

const clamp = (value, low, high) => Math.max(low, Math.min(value, high))
const median = (values) => Float64Array.from(values).sort()[Math.floor((values.length - 1) / 2)]
const maxOf = (values) => values.reduce((max, value) => Math.max(max, value), -Infinity)
const minOf = (values) => values.reduce((min, value) => Math.min(min, value), Infinity)

// The values of each line that a y axis must show. Each of `lines` has a `run`, a `role` and `values`.
// A run's typical size is that of its first value or of its median. A line that goes far beyond the median run's
// has diverged: like an abandoned one, it gets only the room that the others take anyway.
function withoutOutliers(lines, scale) {
  const sizedLines = lines
    .filter(({ values }) => values.length)
    .map((line) => ({ ...line, sizes: line.values.map(Math.abs) }))
  const survivingLines = sizedLines.filter(({ role }) => role !== "abandoned")
  if (!survivingLines.length) return lines.map(({ values }) => values)
  const sizeByRun = new Map()
  for (const { run, sizes } of survivingLines) {
    sizeByRun.set(run, Math.max(sizeByRun.get(run) ?? 0, sizes[0], median(sizes)))
  }
  const typicalSize = median([...sizeByRun.values()])
  const divergenceLimit = Math.max(typicalSize * DIVERGENCE_FACTOR[scale], 1)
  const stablePeaks = survivingLines.map(({ sizes }) => maxOf(sizes)).filter((peak) => peak <= divergenceLimit)
  const maxSize = maxOf([typicalSize * HEADROOM_FACTOR[scale], ...stablePeaks])
  return sizedLines.map(({ values }) => values.filter((value) => Math.abs(value) <= maxSize))
}

// The [low, high] of a y axis for some lists of values. On a log axis they are exponents of ten.
function axisRange(lists, scale) {
  const toAxis = (value) => (scale === "log" ? Math.log10(value) : clamp(value, -MAX_LINEAR_VALUE, MAX_LINEAR_VALUE))
  const ends = lists
    .filter((values) => values.length)
    .flatMap((values) => [minOf(values), maxOf(values)])
    .map(toAxis)
  const [low, high] = ends.length ? [minOf(ends), maxOf(ends)] : [0, 1]
  if (scale === "from-zero") return [0, Math.max(high, 0) * 1.15 || 1]
  const margin = axisMargin(low, high, scale)
  return [low - margin, high + margin]
}

function axisMargin(low, high, scale) {
  const span = high - low
  if (scale === "log") return Math.max(span * AXIS_MARGIN, 0.35 - span / 2) // enough for three ticks
  if (span > Math.abs(high) * 1e-9) return span * AXIS_MARGIN
  return Math.abs(high) * 0.1 || 1 // the values are all the same
}
