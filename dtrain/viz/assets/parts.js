// The parts that the server has sent, and how they are merged into the document. An element that stays is never
// replaced, so the focus, a selection, a scroll position, typed text and whatever is open all survive an update.

// The browser or its scripts set these, so the server's HTML never changes them on an element that stays.
const BROWSER_ATTRIBUTES = ["open", "aria-pressed", "data-roles", "data-picked"]

const parts = new Map() // HTML or JSON, by name
const slotHtml = new WeakMap() // what each slot was last filled with

function applyChanges(changes) {
  for (const [name, part] of Object.entries(changes)) {
    if (part === null) parts.delete(name)
    else parts.set(name, part)
  }
}

// A slot is an element whose data-part names the part that it shows. A part may hold further slots.
function fillSlots(root) {
  for (const slot of root.querySelectorAll("[data-part]")) {
    const html = parts.get(slot.dataset.part) ?? ""
    if (!slot.isConnected || slotHtml.get(slot) === html) continue
    slotHtml.set(slot, html)
    const template = document.createElement("template")
    template.innerHTML = html.trim()
    mergeChildren(slot, template.content)
    fillSlots(slot)
  }
}

// An element is matched by its data-key, or else by its tag and its index among those with that tag. Text is matched
// by the element before it, so that no element has to move for it: a move would close a dialog, and lose the focus.
function childrenByKey(parent) {
  const children = new Map()
  const counts = new Map()
  let previousElementKey = ""
  for (const node of parent.childNodes) {
    const isElement = node.nodeType === Node.ELEMENT_NODE
    const kind = `${node.nodeName} ${isElement ? (node.dataset.key ?? "") : previousElementKey}`
    counts.set(kind, (counts.get(kind) ?? 0) + 1)
    const key = `${kind} ${counts.get(kind)}`
    if (isElement) previousElementKey = key
    children.set(key, node)
  }
  return children
}

// Makes the children of `parent` equal to those of `newParent`, keeping every node that has a match.
function mergeChildren(parent, newParent) {
  const oldChildren = childrenByKey(parent)
  const newChildren = childrenByKey(newParent)
  for (const [key, oldNode] of oldChildren) {
    if (!newChildren.has(key)) oldNode.remove()
  }
  let next = parent.firstChild
  for (const [key, newNode] of newChildren) {
    const oldNode = oldChildren.get(key)
    if (oldNode) mergeNode(oldNode, newNode)
    if (oldNode === next) next = next.nextSibling
    else parent.insertBefore(oldNode ?? newNode, next)
  }
}

function mergeNode(oldNode, newNode) {
  if (oldNode.nodeType !== Node.ELEMENT_NODE) {
    if (oldNode.data !== newNode.data) oldNode.data = newNode.data
    return
  }
  for (const name of new Set([...oldNode.getAttributeNames(), ...newNode.getAttributeNames()])) {
    const value = newNode.getAttribute(name)
    if (BROWSER_ATTRIBUTES.includes(name) || value === oldNode.getAttribute(name)) continue
    if (value === null) oldNode.removeAttribute(name)
    else oldNode.setAttribute(name, value)
  }
  // A slot gets its children from fillSlots, and a chart from drawCharts.
  if (!oldNode.matches("[data-part], [data-chart]")) mergeChildren(oldNode, newNode)
}
