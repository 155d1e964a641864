// Arithmetic for the charts: numbers in words, ticks, and the stretch of values that a y axis shows.

const OUTLIER_FACTOR = { linear: 10, log: 1e4 }

function formatNumber(value, digits = 4) {
  const size = Math.abs(value)
  if (!isFinite(value)) return String(value)
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return value.toExponential(digits - 1).replace(/\.?0+e/, "e")
  return size >= 1e4 && (Number.isInteger(value) || size >= 10 ** digits)
    ? Math.round(value).toLocaleString("en")
    : String(+value.toPrecision(digits))
}

function formatTick(value) {
  const size = Math.abs(value)
  if (size >= 1e6 && size < 1e9 && value % 1e4 === 0) return `${value / 1e6}M`
  if (size >= 1e3 && size < 1e6 && value % 100 === 0) return `${value / 1e3}k`
  return formatNumber(value, 6)
}

function formatDuration(seconds) {
  const units = [[Math.trunc(seconds / 3600), "h"], [Math.trunc((seconds % 3600) / 60), "m"], [+(seconds % 60).toFixed(2), "s"]]
  return units.filter(([count]) => count).map((unit) => unit.join("")).join(" ") || "0"
}

const countUp = (first, last, gap = 1) =>
  Array.from({ length: Math.floor((last - first) / gap) + 1 }, (_, index) => first + index * gap)

function linearTicks(low, high, { least = 0, base = 10, factors = [1, 2, 5, 10] } = {}) {
  const rough = Math.max((high - low) / 6, least)
  const unit = base ** Math.floor(Math.log(rough) / Math.log(base))
  const gap = unit * (factors.find((factor) => unit * factor >= rough) ?? base)
  return countUp(Math.ceil(low / gap), Math.floor(high / gap)).map((index) => +(index * gap).toPrecision(15))
}

const timeTicks = (low, high) => linearTicks(low, high, high - low > 6 ? { base: 60, factors: [1, 2, 5, 10, 15, 30] } : {})

// `low`, `high` and the ticks are powers of ten.
function logTicks(low, high) {
  const decades = high - low
  const digits = decades < 1 ? [1, 2, 3, 5] : decades < 2 ? [1, 2, 5] : decades < 3 ? [1, 3] : [1]
  return countUp(Math.floor(low), Math.ceil(high), Math.ceil(decades / 6))
    .flatMap((power) => digits.map((digit) => power + Math.log10(digit)))
    .filter((tick) => low <= tick && tick <= high)
}

const nearestIndex = (values, at) =>
  values.reduce((best, value, index) => (Math.abs(value - at) < Math.abs(values[best] - at) ? index : best), 0)

function interpolate(at, xs, ys) {
  const after = xs.findIndex((x) => x > at)
  const index = Math.max(after < 0 ? xs.length - 1 : after, 1)
  return ys[index - 1] + ((at - xs[index - 1]) * (ys[index] - ys[index - 1])) / (xs[index] - xs[index - 1])
}

const median = (values) => Float64Array.from(values).sort()[Math.floor((values.length - 1) / 2)]
const largest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity)
const smallest = (values) => values.reduce((least, value) => Math.min(least, value), Infinity)

// The values that an axis must hold, out of `lines`, each with its `run`, `role` and `values`.
// A run's level is the size of its first value or of its median. A line that goes far beyond the middle
// run's level has diverged: like an abandoned one, it gets only the room that the others take anyway.
function bulkOf(lines, scale) {
  const levels = new Map()
  const sized = lines.filter(({ values }) => values.length).map((line) => ({ ...line, sizes: line.values.map(Math.abs) }))
  for (const { run, role, sizes } of sized)
    if (role !== "abandoned") levels.set(run, Math.max(levels.get(run) ?? 0, sizes[0], median(sizes)))
  if (!levels.size) return lines.map(({ values }) => values)
  const level = median([...levels.values()])
  const fence = Math.max(level * OUTLIER_FACTOR[scale], 1)
  const tame = sized.filter(({ role, sizes }) => role !== "abandoned" && largest(sizes) <= fence)
  const room = largest([level * (scale === "log" ? 10 : 1.5), ...tame.map(({ sizes }) => largest(sizes))])
  return sized.map(({ values }) => values.filter((value) => Math.abs(value) <= room))
}

// The ends of a y axis for some lists of values. On a log axis they are powers of ten.
function extentOf(lists, scale) {
  const place = (value) => (scale === "log" ? Math.log10(value) : Math.max(-1e250, Math.min(value, 1e250)))
  const ends = lists.filter((values) => values.length).flatMap((values) => [smallest(values), largest(values)]).map(place)
  const [low, high] = ends.length ? [smallest(ends), largest(ends)] : [0, 1]
  if (scale === "from-zero") return [0, Math.max(high, 0) * 1.15 || 1]
  let margin = high - low > Math.abs(high) * 1e-9 ? (high - low) * 0.08 : Math.abs(high) * 0.1 || 1
  if (scale === "log") margin = Math.max((high - low) * 0.08, 0.35 - (high - low) / 2) // enough for three ticks
  return [low - margin, high + margin]
}
