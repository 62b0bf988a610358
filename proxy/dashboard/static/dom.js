// Builds elements. A string always becomes a text node, so nothing that a user wrote is ever parsed as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value === undefined || value === null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `h("td.number", {title: "…"}, "12")` */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = fill(document.createElement(tag), attributes, children);
  element.classList.add(...classes.filter(Boolean));
  return element;
}

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const put = (element, ...children) => element.replaceChildren(...present(children));

const shown = new WeakMap();
const FOCUSABLE = "a, button, summary, input, [tabindex]";

/** Redraws an element only when its data has changed, and keeps the keyboard's place and the scrolling. */
export function show(element, data, draw) {
  const key = JSON.stringify(data);
  if (shown.get(element) === key) return;
  shown.set(element, key);
  const identity = (control) => control.getAttribute("href") ?? control.dataset.key ?? control.textContent;
  const focused = element.contains(document.activeElement) ? identity(document.activeElement) : null;
  const scrolled = element.querySelector(".scroll")?.scrollLeft;
  put(element, draw(data));
  if (scrolled) element.querySelector(".scroll")?.scrollTo(scrolled, 0);
  if (focused === null) return;
  const controls = [...element.querySelectorAll(FOCUSABLE)];
  (controls.find((control) => identity(control) === focused) ?? controls.at(-1))?.focus({ preventScroll: true });
}
