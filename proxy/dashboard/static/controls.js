// The overview's period, search and filters. Each is built once, so that a refresh never takes the focus from it.

import { address, changed } from "./address.js";
import { isWithheld } from "./api.js";
import { h, show } from "./dom.js";
import { words } from "./format.js";

export const FILTERS = ["tag", "model", "caller", "end_user", "project"];
export const NO_LABEL = "(none)";
export const unfiltered = Object.fromEntries(["q", ...FILTERS].map((name) => [name, ""]));
const PERIODS = { "1h": "1 hour", today: "Today", "24h": "24 hours", "7d": "7 days", "30d": "30 days", all: "All" };
const TYPING_PAUSE_MS = 250;

const go = (parameters) => location.assign(changed(parameters));

export function choices(name, options, chosen, parametersFor) {
  return h("nav.choices", { "aria-label": name }, Object.entries(options).map(([value, text]) =>
    h("a", { href: changed(parametersFor(value)), "data-key": value, "aria-current": value === chosen && "true" }, text)));
}

export function periodPicker() {
  const [presets, summary] = [h("div.presets"), h("summary")];
  const fields = { since: h("input", { type: "date" }), until: h("input", { type: "date" }) };
  const close = () => {
    dates.open = false;
    summary.focus();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    close();
    go({ since: fields.since.value || "all", until: fields.until.value });
  };
  const form = h("form.card", { onsubmit, tabindex: -1 },
    h("label", {}, "From", fields.since), h("label", {}, "To", fields.until), h("button.primary", {}, "Show"));
  const dates = h("details.dates", {
    onkeydown: (event) => event.key === "Escape" && close(),
    // The window itself loses the focus while the browser's own calendar is open.
    onfocusout: (event) => {
      if (document.hasFocus() && !dates.contains(event.relatedTarget)) dates.open = false;
    },
  }, summary, form);

  function update(view) {
    const custom = Boolean(view.until) || !Object.hasOwn(PERIODS, view.since);
    show(presets, view, () => choices("Period", PERIODS, custom ? null : view.since, (since) => ({ since, until: "" })));
    show(summary, [view.since, view.until], () => {
      for (const [name, field] of Object.entries(fields)) field.value = /^\d{4}-\d\d-\d\d$/.test(view[name]) ? view[name] : "";
      summary.classList.toggle("chosen", custom);
      return custom ? `${view.since === "all" ? "…" : view.since} to ${view.until || "now"}` : "Dates";
    });
  }

  return { element: h("div.periods", {}, presets, dates), update };
}

export function filterBar() {
  let typing = null;
  const search = h("input", { type: "search", "aria-label": "Search", placeholder: "Search conversations", maxlength: 200 });
  const selects = Object.fromEntries(FILTERS.map((name) =>
    [name, h("select", { "aria-label": `Filter by ${words(name)}`, onchange: (event) => go({ [name]: event.target.value }) })]));
  const onclick = () => {
    go(unfiltered);
    selects.tag.focus();
  };
  const clear = h("button.quiet", { type: "button", onclick }, "Clear");

  function submit() {
    clearTimeout(typing);
    typing = null;
    if (!search.isConnected) return;
    // A search is one step of the browser's history, however many keys it takes.
    const q = search.value.trim();
    location[q && address().parameters.q ? "replace" : "assign"](changed({ q }));
  }

  search.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(submit, TYPING_PAUSE_MS);
  });
  search.addEventListener("keydown", (event) => event.key === "Enter" && submit());

  /** `labels` has the values to choose from, for each filter. */
  function update(view, labels) {
    if (typing === null && search.value.trim() !== (view.q ?? "")) search.value = view.q ?? "";
    for (const [name, select] of Object.entries(selects)) {
      const values = [...new Set([...(labels[name] ?? []).map((value) => value || NO_LABEL), view[name]])].filter(Boolean).sort();
      show(select, values, () => [h("option", { value: "" }, `All ${words(name)}s`), values.map((value) => h("option", { value }, value))]);
      if (select.value !== (view[name] ?? "")) select.value = view[name] ?? "";
      select.classList.toggle("chosen", Boolean(view[name]));
    }
    selects.end_user.hidden = !view.end_user && !labels.end_user?.some(Boolean);
    search.disabled = selects.project.disabled = isWithheld();
    clear.hidden = !Object.keys(unfiltered).some((name) => view[name]);
  }

  return { element: h("div.filters", { role: "search" }, search, Object.values(selects), clear), update };
}
