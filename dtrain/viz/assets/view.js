// What the user has chosen. It lives in the address after #, and only this file changes it; view.py reads it.

let view = new URLSearchParams(location.hash.slice(1))
let addressTimer = null

// An empty value restores the default, and a list repeats the field.
function choose(fields) {
  for (const [name, value] of Object.entries(fields)) {
    view.delete(name)
    for (const item of Array.isArray(value) ? value : value === "" ? [] : [value]) view.append(name, item)
  }
  writeAddress()
  dispatchEvent(new Event("viewchange"))
}

// Browsers refuse more than a few changes of address a second, and a slider makes more.
function writeAddress() {
  const address = `#${view}`
  if (addressTimer !== null || location.hash === address) return
  history.replaceState(null, "", address)
  addressTimer = setTimeout(() => ((addressTimer = null), writeAddress()), 350)
}

addEventListener("hashchange", () => {
  view = new URLSearchParams(location.hash.slice(1))
  dispatchEvent(new Event("viewchange"))
})

function zoomOf(fields) {
  const [from, to] = ["from", "to"].map((name) => parseFloat(fields.get(name)))
  return from < to && isFinite(to - from) ? [from, to] : null
}

const zoomTo = ([from, to] = ["", ""], others = {}) => choose({ from, to, ...others })

// The same stretch of the first run stays in view.
function switchAxis(axis) {
  if (axis === (view.get("axis") ?? "")) return
  const [steps, seconds] = JSON.parse(parts.get("x axis")).clock
  const [known, wanted] = axis === "time" ? [steps, seconds] : [seconds, steps]
  const zoom = zoomOf(view)?.map((at) => interpolate(at, known, wanted))
  zoomTo(zoom?.[0] < zoom?.[1] ? zoom : undefined, { axis })
}

// The server chooses until the user does, and adds a run's other seeds.
function pickedRuns() {
  const [wanted, answered] = [view, frameView].map((fields) => fields.getAll("run"))
  return new Set(JSON.stringify(wanted) === JSON.stringify(answered) ? JSON.parse(parts.get("choice")).picked : wanted)
}

function togglePick(names) {
  const picked = pickedRuns()
  const remove = names.every((name) => picked.has(name))
  for (const name of names) remove ? picked.delete(name) : picked.add(name)
  picked.delete("")
  choose({ run: picked.size ? [...picked] : [""] })
}

function showChoices() {
  const picked = pickedRuns()
  for (const element of document.querySelectorAll("[data-pick]")) {
    const names = JSON.parse(element.dataset.pick)
    element.checked = element.toggleAttribute("data-picked", names.length > 0 && names.every((name) => picked.has(name)))
  }
  for (const control of document.querySelectorAll("[data-view]")) {
    const value = view.get(control.dataset.view)
    if (control.matches("[data-toggle], .joined *")) control.ariaPressed = control.value === (value ?? "")
    if (control.matches("button, :active")) continue
    const steps = JSON.parse(control.dataset.steps ?? "null")
    const wanted = steps ? String(nearestIndex(steps, +(value ?? steps.at(-1)))) : (value ?? control.defaultValue)
    if (control.value !== wanted) control.value = wanted
  }
  document.getElementById("unzoom").disabled = !zoomOf(view)
}

addEventListener("input", ({ target }) => {
  const { view: name, steps } = target.dataset
  // At its right end, a slider over the steps follows the run.
  if (name) choose({ [name]: steps ? (JSON.parse(steps).slice(0, -1)[target.value] ?? "") : target.value })
})

addEventListener("click", ({ target }) => {
  const control = target.closest("button[data-view], .served [data-pick], #unzoom")
  if (!control) return
  const { view: name, pick, toggle } = control.dataset
  if (pick) togglePick(JSON.parse(pick))
  else if (name === "axis") switchAxis(control.value)
  else if (name) choose({ [name]: toggle !== undefined && view.has(name) ? "" : control.value })
  else zoomTo()
})
