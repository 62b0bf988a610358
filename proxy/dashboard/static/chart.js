// One SVG chart: axes, a legend, and a readout that follows the pointer or the arrow keys.
//
// Its data is {length, series, format, axis, tick(index), title(index), notes(index), marks, keys, counts}.
// With `counts`, the levels of the axis are whole numbers.
// A series is {name, tone, values, shape}. The shapes "bar" and "band" stack; "area" and "limit" do not.

import { h, put, show, svg } from "./dom.js";

const MARGIN = { top: 18, right: 6, bottom: 24, leastLeft: 40 };
const AXIS_CHAR_PX = 7.2;
const STACKED = ["bar", "band"];

export function chart(label, heightPx) {
  const plot = h("div.plot", { tabindex: 0, role: "group", "aria-label": `${label}. The arrow keys read its values.` });
  const [drawing, readout, legend] = [h("div"), h("div.readout", { "aria-live": "polite", hidden: true }), h("ul.legend")];
  const cursor = svg("rect", { class: "cursor", y: MARGIN.top, height: heightPx - MARGIN.top - MARGIN.bottom });
  plot.append(drawing, readout);
  plot.style.height = `${heightPx}px`;
  let data, scale;
  let active = null;

  function draw() {
    if (!data || !plot.clientWidth) return;
    scale = scaleFor(data, plot.clientWidth, heightPx);
    const size = { width: scale.width, height: heightPx, "aria-hidden": "true" };
    put(drawing, svg("svg", size, axes(data, scale), cursor, shapes(scale), marks(data, scale)));
    point(active);
  }

  function point(index) {
    active = index === null || !data?.length ? null : Math.max(0, Math.min(data.length - 1, index));
    readout.hidden = active === null;
    cursor.setAttribute("width", active === null ? 0 : Math.max(scale.slot, 1.5));
    if (active === null) return;
    cursor.setAttribute("x", scale.x(active) - scale.slot / 2);
    show(readout, valuesAt(data, active), readoutLines);
    const gap = Math.min(scale.slot / 2, 30) + 10;
    const left = scale.x(active) > scale.width / 2 ? scale.x(active) - gap - readout.offsetWidth : scale.x(active) + gap;
    readout.style.left = `${Math.max(0, Math.min(left, scale.width - readout.offsetWidth))}px`;
  }

  const follow = (event) =>
    scale && point(Math.floor((event.clientX - plot.getBoundingClientRect().left - scale.left) / scale.slot));
  plot.addEventListener("pointermove", follow);
  plot.addEventListener("pointerdown", follow);
  plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || point(null));
  plot.addEventListener("focus", () => point(active ?? Infinity));
  plot.addEventListener("blur", () => point(null));
  plot.addEventListener("keydown", (event) => {
    const at = active ?? data.length;
    const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, PageUp: at - 10, PageDown: at + 10, Home: 0, End: Infinity, Escape: null };
    if (!(event.key in moves) || event.altKey || event.metaKey) return;
    event.preventDefault();
    point(moves[event.key]);
  });
  new ResizeObserver(draw).observe(plot);

  function update(next) {
    data = next;
    const entries = [...data.series, ...(data.keys ?? [])].map(({ name, share, tone, shape }) => ({ name, share, tone, shape }));
    show(legend, entries, () => entries.map((entry) => h("li", {}, swatch(entry), h("span.wrap", {}, entry.name), entry.share && h("b", {}, entry.share))));
    draw();
  }

  return { element: h("div.chart", {}, legend, plot), update };
}

export const swatch = ({ tone, shape }) => h(`span.swatch.${tone}.${shape ?? ""}`);

function valuesAt(data, index) {
  const rows = data.series.filter(({ values }) => values[index]);
  return {
    title: data.title(index),
    rows: rows.map(({ name, tone, shape, values }) => ({ name, tone, shape, text: data.format(values[index]) })),
    notes: (data.notes?.(index) ?? []).filter(Boolean),
  };
}

const readoutLines = ({ title, rows, notes }) => [
  h("strong", {}, title),
  rows.map((row) => h("div.line", {}, swatch(row), h("span.wrap", {}, row.name), h("b", {}, row.text))),
  notes.map((note) => h("div.soft", {}, note)),
];

const highest = (values) => values.reduce((most, value) => Math.max(most, value), 0);

/** Each series with the level that it starts from. Below zero there is no room, so only the readout shows a loss. */
function layers(data) {
  let floor = new Array(data.length).fill(0);
  return data.series.map((series) => {
    const stacks = STACKED.includes(series.shape);
    const low = stacks ? floor : floor.map(() => 0);
    const high = series.values.map((value, index) => low[index] + Math.max(0, value));
    if (stacks) floor = high;
    return { ...series, low, high };
  });
}

function scaleFor(data, width, height) {
  const stacked = layers(data);
  const most = highest(stacked.map((layer) => highest(layer.high))) || 1;
  const power = Math.max(data.counts ? 1 : 0, 10 ** Math.floor(Math.log10(most / 4)));
  const step = [1, 2, 2.5, 5, 10].map((factor) => factor * power).find((size) => size * 4.5 >= most && (!data.counts || Number.isInteger(size)));
  const top = Math.max(Math.ceil(most / step - 0.3) * step, most);
  const levels = Array.from({ length: Math.floor(top / step + 1e-9) + 1 }, (_, index) => index * step);
  const left = Math.max(MARGIN.leastLeft, 10 + AXIS_CHAR_PX * highest(levels.map((level) => data.axis(level).length)));
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const slot = (right - left) / Math.max(1, data.length);
  return {
    width, left, right, bottom, slot, stacked, levels,
    x: (index) => left + (index + 0.5) * slot,
    y: (value) => bottom - (value / top) * (bottom - MARGIN.top),
  };
}

function axes(data, { left, right, bottom, slot, levels, x, y }) {
  const every = (data.strides ?? [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000]).find((stride) => stride * slot >= 60) ?? data.length;
  const ticks = Array.from({ length: data.length }, (_, index) => index).filter(
    (index) => (index + (data.phase ?? 0)) % every === 0 && x(index) < right - 18);
  return [
    levels.map((level) => [
      svg("line", { class: level ? "grid" : "base", x1: left, x2: right, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, data.axis(level)),
    ]),
    ticks.map((index) => svg("text", { x: x(index), y: bottom + 17, "text-anchor": "middle" }, data.tick(index))),
  ];
}

function shapes({ stacked, slot, left, right, x, y }) {
  const line = (values) => {
    const inner = values.map((value, index) => `${x(index).toFixed(1)},${y(value).toFixed(1)}`);
    return values.length ? [`${left},${y(values[0])}`, ...inner, `${right},${y(values.at(-1))}`] : [];
  };
  const width = Math.min(slot > 4 ? slot * 0.76 : slot, 56);
  const bar = (low, high, index) =>
    high > low ? `M${x(index) - width / 2},${y(low)}V${y(high)}h${width}V${y(low)}z` : "";
  return stacked.map(({ shape, tone, low, high }) => {
    const path = (kind, d) => svg("path", { class: `${kind} ${tone}`, d });
    if (shape === "bar") return path("bar", high.map((value, index) => bar(low[index], value, index)).join(""));
    if (shape === "limit") return path("limit", limit(high, slot, x, y));
    const filled = path(shape, `M${[...line(high), ...line(low).reverse()].join("L")}z`);
    return shape === "area" ? [filled, path("edge", `M${line(high).join("L")}`)] : filled;
  });
}

/** Level stretches, with a gap where the limit is unknown. */
function limit(values, slot, x, y) {
  return values.map((value, index) => {
    const start = value === values[index - 1] ? "" : `M${x(index) - slot / 2},${y(value)}`;
    return value ? start + (value === values[index + 1] ? "" : `H${x(index) + slot / 2}`) : "";
  }).join("");
}

function marks(data, { bottom, x }) {
  return (data.marks ?? []).map(({ index, tone }) => [
    data.marks.length <= 40 && svg("line", { class: `mark ${tone}`, x1: x(index), x2: x(index), y1: 12, y2: bottom }),
    svg("path", { class: `pin ${tone}`, d: `M${x(index) - 4},5h8l-4,7z` }),
  ]);
}
