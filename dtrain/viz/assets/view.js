// The view: what the user has chosen. It lives in the URL after #. This file changes it, and view.py reads it.

const URL_THROTTLE_MS = 350

let view = new URLSearchParams(location.hash.slice(1))
let urlTimer = null

// Sets some fields of the view. An empty value restores the default, and a list repeats the field.
function updateView(fields) {
  if (fields.focus && view.has("focus") && fields.focus !== view.get("focus")) forgetExhibitSteps()
  for (const [name, value] of Object.entries(fields)) {
    view.delete(name)
    if (value === "") continue
    for (const item of Array.isArray(value) ? value : [value]) view.append(name, item)
  }
  writeUrl()
  dispatchEvent(new Event("viewchange"))
}

// A step that was chosen on a slider is one of the run in focus, and means nothing for another.
function forgetExhibitSteps() {
  for (const name of [...view.keys()]) {
    if (name.startsWith("at.")) view.delete(name)
  }
}

// The server gives each drawn run a colour, and the address keeps those for the next page that opens it.
function keepColors() {
  const { colors } = JSON.parse(parts.get("choice"))
  if (colors !== (view.get("colors") ?? "")) updateView({ colors })
}

// This is throttled: browsers refuse more than a few changes of the URL a second, and a slider makes more.
function writeUrl() {
  const hash = `#${view}`
  if (urlTimer !== null || location.hash === hash) return
  history.replaceState(null, "", hash)
  urlTimer = setTimeout(() => {
    urlTimer = null
    writeUrl()
  }, URL_THROTTLE_MS)
}

addEventListener("hashchange", () => {
  view = new URLSearchParams(location.hash.slice(1))
  dispatchEvent(new Event("viewchange"))
})

// A view's zoom as [from, to], or null if it has none.
function zoomOf(fields) {
  const from = parseFloat(fields.get("from"))
  const to = parseFloat(fields.get("to"))
  return from < to && isFinite(to - from) ? [from, to] : null
}

function zoomTo([from, to], otherFields = {}) {
  updateView({ from, to, ...otherFields })
}

function resetZoom(otherFields = {}) {
  zoomTo(["", ""], otherFields)
}

// Switches between steps and time, and converts the zoom so that the same stretch of the first run stays in view.
function switchAxis(axis) {
  if (axis === (view.get("axis") ?? "")) return
  const [steps, seconds] = JSON.parse(parts.get("x axis")).clock
  const [oldUnits, newUnits] = axis === "time" ? [steps, seconds] : [seconds, steps]
  const zoom = zoomOf(view)?.map((x) => interpolate(x, oldUnits, newUnits))
  if (zoom && zoom[0] < zoom[1]) zoomTo(zoom, { axis })
  else resetZoom({ axis })
}

// The names of the picked runs. The server's list counts if it is up to date, because the server picks until the user
// does, and adds a run's other seeds.
function pickedRuns() {
  const requested = view.getAll("run")
  const isUpToDate = JSON.stringify(requested) === JSON.stringify(frameView.getAll("run"))
  return new Set(isUpToDate ? JSON.parse(parts.get("choice")).picked : requested)
}

function togglePicked(names) {
  const picked = pickedRuns()
  const allPicked = names.every((name) => picked.has(name))
  for (const name of names) {
    if (allPicked) picked.delete(name)
    else picked.add(name)
  }
  // An empty name stands for no runs, since without the field the server would pick.
  picked.delete("")
  updateView({ run: picked.size ? [...picked] : [""] })
}

// Makes the checkboxes, buttons and inputs show the view.
function syncControls() {
  keepColors()
  const picked = pickedRuns()
  for (const element of document.querySelectorAll("[data-pick]")) {
    const names = JSON.parse(element.dataset.pick)
    const isPicked = names.length > 0 && names.every((name) => picked.has(name))
    element.toggleAttribute("data-picked", isPicked)
    element.checked = isPicked
  }
  for (const control of document.querySelectorAll("[data-view]")) {
    const value = view.get(control.dataset.view)
    if (control.matches("[data-toggle], .joined *")) control.ariaPressed = control.value === (value ?? "")
    if (control.matches("button, :active")) continue // a slider that is being dragged is left alone
    const wanted = inputValueFor(control, value)
    if (control.value !== wanted) control.value = wanted
  }
  document.getElementById("unzoom").disabled = !zoomOf(view)
}

// What an input shows for its field's value. A slider with data-steps holds an index into those.
function inputValueFor(input, value) {
  if (!input.dataset.steps) return value ?? input.defaultValue ?? ""
  const steps = JSON.parse(input.dataset.steps)
  return String(nearestIndex(steps, Number(value ?? steps.at(-1))))
}

// The inverse of inputValueFor. At its right end, a slider over the steps gives no step, and so follows the run.
function fieldValueOf(input) {
  if (!input.dataset.steps) return input.value
  const earlierSteps = JSON.parse(input.dataset.steps).slice(0, -1)
  return earlierSteps[input.value] ?? ""
}

addEventListener("input", ({ target }) => {
  const field = target.dataset.view
  if (field) updateView({ [field]: fieldValueOf(target) })
})

addEventListener("click", ({ target }) => {
  const control = target.closest("button[data-view], .served [data-pick], #unzoom")
  if (!control) return
  const { view: field, pick, toggle } = control.dataset
  if (pick) {
    togglePicked(JSON.parse(pick))
  } else if (field === "axis") {
    switchAxis(control.value)
  } else if (field) {
    const togglesOff = toggle !== undefined && view.has(field)
    updateView({ [field]: togglesOff ? "" : control.value })
  } else {
    resetZoom()
  }
})
