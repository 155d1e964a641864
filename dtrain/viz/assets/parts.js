// The parts that the server has sent, and how they get into the document. An element that stays is never replaced,
// so the focus, a selection, a scroll position, typed text and whatever is open all outlast an update.

const parts = new Map()
const filledWith = new WeakMap()

function applyChanges(changes) {
  for (const [name, part] of Object.entries(changes)) part === null ? parts.delete(name) : parts.set(name, part)
}

function fillSlots(root) {
  for (const slot of root.querySelectorAll("[data-part]")) {
    const html = parts.get(slot.dataset.part) ?? ""
    if (!slot.isConnected || filledWith.get(slot) === html) continue
    filledWith.set(slot, html)
    mergeChildren(slot, Object.assign(document.createElement("template"), { innerHTML: html.trim() }).content)
    fillSlots(slot)
  }
}

// An element is matched by its data-key, or else by its tag and its place among its like. Text is matched by the
// element before it, so that no element has to move for it: a move would close a dialog, and lose the focus.
function keyedChildren(parent) {
  const counts = new Map()
  let previous = ""
  return new Map([...parent.childNodes].map((node) => {
    const isElement = node.nodeType === Node.ELEMENT_NODE
    const kind = `${node.nodeName} ${isElement ? (node.dataset.key ?? "") : previous}`
    counts.set(kind, (counts.get(kind) ?? 0) + 1)
    const key = `${kind} ${counts.get(kind)}`
    if (isElement) previous = key
    return [key, node]
  }))
}

function mergeChildren(parent, wanted) {
  const [olds, news] = [keyedChildren(parent), keyedChildren(wanted)]
  for (const [key, old] of olds) if (!news.has(key)) old.remove()
  let next = parent.firstChild
  for (const [key, node] of news) {
    const old = olds.get(key)
    if (old) mergeNode(old, node)
    if (old === next) next = next.nextSibling
    else parent.insertBefore(old ?? node, next)
  }
}

const isTheBrowsers = (attribute) => ["open", "aria-pressed", "data-roles", "data-picked"].includes(attribute)

function mergeNode(old, node) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== node.data) old.data = node.data
    return
  }
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name)
    if (isTheBrowsers(name) || value === old.getAttribute(name)) continue
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value)
  }
  if (!old.matches("[data-part], [data-chart]")) mergeChildren(old, node)
}
