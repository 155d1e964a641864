// The browser's side of page.py: it sends the view and commands, and renders the frames that come.

const SILENCE_SECONDS = 6 // without a frame, after which the page warns
const RETRY_MS = 1000

let mailbox = null // the Mailbox of page.py
let frameView = null // the view that the parts were made for
let online = true

function render() {
  if (!frameView) return
  const { focus } = JSON.parse(parts.get("choice"))
  // The first run in focus becomes the user's choice, so that the controls never move on by themselves.
  if (focus && !view.has("focus")) {
    updateView({ focus }) // which renders again
    return
  }
  fillSlots(document)
  syncControls()
  syncTryDialog()
  const canSteer = online && focus === view.get("focus")
  for (const controls of document.querySelectorAll(".steering")) controls.disabled = !canSteer
  document.title = focus ? `${focus} · dtrain` : "dtrain"
  drawCharts(mailbox.plots, frameView)
}

addEventListener("resize", render)

// The entry point of a page that has a server.
function startLivePage(model) {
  mailbox = model
  let lastFrameNumber = 0
  let lastFrameTime = performance.now()

  function sendReceipt() {
    if (online) mailbox.receipt = JSON.stringify({ view: String(view), drawn: lastFrameNumber })
  }

  mailbox.properties.frame.change.connect(() => {
    const frame = JSON.parse(mailbox.frame)
    applyChanges(frame.changes)
    lastFrameNumber = frame.number
    lastFrameTime = performance.now()
    frameView = new URLSearchParams(frame.view)
    try {
      render()
    } finally {
      sendReceipt() // or the server would send no more frames
    }
    setBanner("")
  })
  addEventListener("viewchange", () => {
    sendReceipt()
    render()
  })
  setInterval(() => {
    const silence = Math.round((performance.now() - lastFrameTime) / 1000)
    if (online && silence >= SILENCE_SECONDS) {
      setBanner(`No news from the dashboard for ${silence} s. The page skips ahead when there is some.`)
    }
  }, 1000)
  sendReceipt()
}

// The entry point of a static file, which holds what each choice changes in the parts; see snapshot.py.
function startStaticPage(model) {
  mailbox = model
  frameView = new URLSearchParams()
  const precomputedViews = JSON.parse(mailbox.frame)

  function showView() {
    view.delete("axis") // a file has only steps
    parts.clear()
    for (const [fields, changes] of precomputedViews) {
      if (Object.entries(fields).every(([name, value]) => view.get(name) === value)) applyChanges(changes)
    }
    render()
  }

  addEventListener("viewchange", showView)
  showView()
}

// Shows a message about the connection at the top of the page, or hides it if `text` is empty.
function setBanner(text) {
  const banner = document.getElementById("connection")
  banner.textContent = text
  banner.hidden = !text
}

// Keeps the last frame on the screen after the connection is lost, and reloads the page once the server is back.
async function waitForServer() {
  online = false
  document.body.classList.add("offline")
  render()
  let status = null
  while (status !== 200) {
    setBanner(status === 403
      ? "The dashboard was started again, with a new token. Open the address that it printed."
      : "The dashboard has gone, and this is the last that it showed. To see the runs again, start dtrain viz on their folder.")
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS))
    const response = await fetch(`metadata${location.search}`).catch(() => null)
    status = response?.status
  }
  location.reload()
}

// The element names the run that it was drawn for, so a command cannot reach any other.
// The answer goes to the part "answer/PLACE" if the click came from within an element with data-place.
function sendCommand(element, ...values) {
  const request = JSON.parse(element.dataset.command)
  sendRequest({ ...request, place: placeOf(element), words: [...request.words, ...values] })
}

function sendRequest(request) {
  // The time makes a repeated command a change of the property, which Bokeh would otherwise not send.
  mailbox.command = JSON.stringify({ ...request, time: performance.now() })
}

function placeOf(element) {
  return element.closest("dialog")?.openedFrom ?? element.closest("[data-place]")?.dataset.place ?? ""
}

// Opens a confirmation dialog. Of its radio buttons, it selects the one with `value`, or without one its default.
function openDialog(dialog, value, place) {
  dialog.openedFrom = place
  const radios = [...dialog.querySelectorAll("[type=radio]")]
  const selected = radios.find((radio) => (value ? radio.value === value : "first" in radio.dataset)) ?? radios[0]
  if (selected) selected.checked = true
  dialog.showModal()
  selected?.focus()
}

// navigator.clipboard is missing on a page that is served over plain HTTP from another host.
function copyToClipboard(element) {
  getSelection().selectAllChildren(element)
  document.execCommand("copy")
}

addEventListener("click", (event) => {
  const button = event.target.closest("button")
  if (!button) return
  // The second click of a double click would repeat a command, or hit whatever the first has put in its place.
  if (event.detail > 1 && button.matches("[data-command]:not([data-repeats]), [data-ask], dialog button")) {
    event.preventDefault()
    return
  }
  if (button.dataset.command) sendCommand(button)
  if (button.dataset.ask) openDialog(document.getElementById(button.dataset.ask), button.value, placeOf(button))
  if (button.matches("[data-copy]")) copyToClipboard(button.form.querySelector("code"))
  if (button.matches("[data-cancel]")) button.closest("dialog").close()
})

addEventListener("submit", (event) => {
  const form = event.target
  if (form.method !== "dialog") event.preventDefault()
  if (form.dataset.command) sendCommand(form, ...new FormData(form).getAll("value").map((value) => value.trim()))
  form.reset() // a rate that stayed in its box would pass for the one in force
})
