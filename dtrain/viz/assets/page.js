// The browser's side of page.py: it sends the view and commands, and shows the frames that come.

const SILENCE_SECONDS = 6

let mailbox = null
let frameView = null // the view that the parts were made for
let online = true

function show() {
  if (!frameView) return
  const { focus } = JSON.parse(parts.get("choice"))
  // The first run in focus becomes the user's choice, so that the controls never move on by themselves.
  if (focus && !view.has("focus")) return choose({ focus })
  fillSlots(document)
  showChoices()
  for (const controls of document.querySelectorAll(".steering")) controls.disabled = !online || focus !== view.get("focus")
  document.title = focus ? `${focus} · dtrain` : "dtrain"
  drawCharts(mailbox.plots, frameView)
}

addEventListener("resize", show)

// With a server.
function follow(model) {
  mailbox = model
  let [drawn, heard] = [0, performance.now()]
  const report = () => online && (mailbox.receipt = JSON.stringify({ view: String(view), drawn }))
  mailbox.properties.frame.change.connect(() => {
    const frame = JSON.parse(mailbox.frame)
    applyChanges(frame.changes)
    ;[drawn, heard, frameView] = [frame.number, performance.now(), new URLSearchParams(frame.view)]
    try {
      show()
    } finally {
      report()
    }
    announce("")
  })
  addEventListener("viewchange", () => (report(), show()))
  setInterval(() => {
    const silence = Math.round((performance.now() - heard) / 1000)
    if (online && silence >= SILENCE_SECONDS) announce(`No news from the dashboard for ${silence} s. The page skips ahead when there is some.`)
  }, 1000)
  report()
}

// In a file, which holds what each choice changes; see snapshot.py.
function replay(model) {
  mailbox = model
  frameView = new URLSearchParams()
  const alternatives = JSON.parse(mailbox.frame)
  const answer = () => {
    view.delete("axis") // a file has only steps
    parts.clear()
    for (const [choices, changes] of alternatives)
      if (Object.entries(choices).every(([name, value]) => view.get(name) === value)) applyChanges(changes)
    show()
  }
  addEventListener("viewchange", answer)
  answer()
}

function announce(textContent) {
  Object.assign(document.getElementById("connection"), { textContent, hidden: !textContent })
}

async function awaitServer() {
  online = false
  document.body.classList.add("offline")
  show()
  let status = null
  while (status !== 200) {
    announce(status === 403
      ? "The dashboard was started again, with a new token. Open the address that it printed."
      : "The dashboard has gone, and this is the last that it showed. To see the runs again, start dtrain viz on their folder.")
    await new Promise((resolve) => setTimeout(resolve, 1000))
    status = (await fetch(`metadata${location.search}`).catch(() => null))?.status
  }
  location.reload()
}

// The element names the run that it was drawn for, so a command cannot reach any other.
function sendCommand(element, ...values) {
  const click = JSON.parse(element.dataset.command)
  mailbox.click = JSON.stringify({ ...click, words: [...click.words, ...values], time: performance.now() })
}

function ask(dialog, value) {
  const radios = [...dialog.querySelectorAll("[type=radio]")]
  const chosen = radios.find((radio) => (value ? radio.value === value : "first" in radio.dataset)) ?? radios[0]
  if (chosen) chosen.checked = true
  dialog.showModal()
  chosen?.focus()
}

// The dialog belongs to no part, so it outlasts its checkpoint, which a live run may prune within a second.
function showFork(texts) {
  const dialog = document.getElementById("fork")
  for (const [selector, text] of Object.entries(texts)) dialog.querySelector(selector).textContent = text
  dialog.showModal()
}

// navigator.clipboard is missing on a page that is served over plain HTTP from another host.
function copy(element) {
  getSelection().selectAllChildren(element)
  document.execCommand("copy")
}

addEventListener("click", ({ target }) => {
  const button = target.closest("button")
  if (button?.dataset.command) sendCommand(button)
  if (button?.dataset.ask) ask(document.getElementById(button.dataset.ask), button.value)
  if (button?.dataset.fork) showFork(JSON.parse(button.dataset.fork))
  if (button?.matches("[data-copy]")) copy(button.form.querySelector("code"))
  if (button?.matches("[data-cancel]")) button.closest("dialog").close()
})

addEventListener("submit", (event) => {
  const form = event.target
  if (form.method !== "dialog") event.preventDefault()
  if (form.dataset.command) sendCommand(form, ...new FormData(form).getAll("value").map((value) => value.trim()))
  form.reset() // a rate that stayed in its box would pass for the one in force
})
