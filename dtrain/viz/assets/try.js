// The forms of try.html. The dialog that tries a change is open while the view has the field `try`, the checkpoint to
// start from. Each setting that the user gives is a field `try.NAME`, from which the server makes the fork's command.

const TRY_PREFIX = "try."

const answeredForks = new Set() // the ids of the commands whose forks have closed the dialog

// Makes the dialog follow the view. Once its fork trains, it closes, and the fork is drawn.
function syncTryDialog() {
  const dialog = document.getElementById("try")
  if (!dialog || !view.has("try") || frameView.get("try") !== view.get("try")) return
  if (!dialog.open) dialog.showModal()
  const from = dialog.querySelector("[data-from]")
  if (from.value !== from.dataset.from) from.value = from.dataset.from
  const { started, folder } = dialog.querySelector(".answer").dataset
  if (!started || answeredForks.has(started)) return
  answeredForks.add(started)
  const rows = [...document.querySelectorAll("[data-fork-name]")].map((row) => row.dataset.forkName)
  const name = rows.find((row) => folder.endsWith(`/${row}`))
  if (name && view.has("run") && !pickedRuns().has(name)) togglePicked([name])
  dialog.close()
}

function tryFields() {
  return [...view].filter(([field]) => field.startsWith(TRY_PREFIX))
}

function startFork(button) {
  const settings = tryFields()
    .filter(([, value]) => value.trim())
    .map(([field, value]) => `${field.slice(TRY_PREFIX.length)}=${value}`)
  sendRequest({ ...JSON.parse(button.dataset.start), place: "try", words: ["fork", view.get("try"), ...settings] })
}

// The weights of a mixture are one value. A source whose box is empty keeps its weight.
function joinWeights(form) {
  const inputs = [...form.querySelectorAll("[data-source]")]
  const weights = inputs.map((input) => [input.dataset.source, Number(input.value || input.placeholder)])
  if (weights.length) form.elements.value.value = JSON.stringify(Object.fromEntries(weights))
}

addEventListener("input", ({ target }) => {
  if (target.matches("[data-from]")) updateView({ try: target.value })
})

// This comes before the listener of page.js, which sends a form's command and empties the form.
addEventListener("submit", (event) => {
  const form = event.target
  joinWeights(form)
  if (!form.closest("#try")) return
  event.preventDefault()
  event.stopPropagation()
  const start = form.querySelector("[data-start]")
  if (start) startFork(start)
}, { capture: true })

addEventListener("close", ({ target }) => {
  if (target.id === "try") updateView(Object.fromEntries([["try", ""], ...tryFields().map(([field]) => [field, ""])]))
}, { capture: true })
