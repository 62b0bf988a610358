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
  const key = JSON.stringify(data) ?? "";
  if (shown.get(element) === key) return;
  shown.set(element, key);
  const refocus = element.contains(document.activeElement) && document.activeElement !== element && focusIn(element);
  const scrolled = element.querySelector(".scroll")?.scrollLeft;
  put(element, draw(data));
  if (scrolled) element.querySelector(".scroll")?.scrollTo(scrolled, 0);
  if (refocus) refocus();
}

const identity = (control) => control.dataset.key ?? control.getAttribute("href") ?? control.textContent;

/** Notes where the focus is, and returns a function that puts it there again. Rows of lists have the class `item`. */
function focusIn(element) {
  const focused = document.activeElement;
  const all = (selector) => [...element.querySelectorAll(selector)];
  const alike = () => all(FOCUSABLE).filter((control) => identity(control) === identity(focused));
  const position = alike().indexOf(focused);
  const rowsBefore = all(".item").filter((row) => row.compareDocumentPosition(focused) === Node.DOCUMENT_POSITION_FOLLOWING).length;
  return () => {
    // After "Show more", reading goes on at the first new row.
    const same = !focused.dataset.pressed && (alike()[position] ?? alike()[0]);
    const row = all(".item")[rowsBefore] ?? all(".item").at(-1);
    const target = same || (focused.dataset.pressed && row?.querySelector("a")) || row || element.closest("section, main");
    if (!target.matches(FOCUSABLE)) target.tabIndex = -1;
    target.focus({ preventScroll: !focused.dataset.pressed });
  };
}
