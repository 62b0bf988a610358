// The data of the chart of spend over time.

import { axisDollars, clock, count, date, day, dollars, duration, seconds, whole } from "./format.js";

const [HOUR_MS, DAY_MS] = [3_600_000, 86_400_000];

export const stepName = (ms) => (ms >= DAY_MS ? count(ms / DAY_MS, "day") : duration(ms).replace(".0", ""));

export function spendChart({ step_ms, edges_ms, cost_usd, saved_usd, calls, errors, models }) {
  const rest = cost_usd.map((total, index) => models.reduce((left, model) => left - model.cost_usd[index], total));
  const series = [
    ...models.map(({ model, cost_usd: values }, index) => ({ name: model || "(none)", tone: `c${index}`, values })),
    { name: "Other models", tone: "neutral", values: rest.map((value) => (value > 5e-10 ? value : 0)) },
    { name: "Saved", tone: "saved", values: saved_usd },
  ];
  const sinceMidnight = edges_ms[0] - new Date(edges_ms[0]).setHours(0, 0, 0, 0);
  const time = step_ms < 60_000 ? seconds : clock;
  return {
    length: cost_usd.length,
    series: series.filter(({ values }) => values.some(Boolean)).map((each) => ({ ...each, shape: "bar" })),
    format: dollars,
    axis: axisDollars,
    strides: step_ms >= DAY_MS ? [1, 2, 7, 14, 28] : step_ms >= HOUR_MS / 4 ? [1, 2, 4, 8, 12, 24, 48] : [1, 2, 5, 10, 20, 30, 60],
    phase: Math.round(sinceMidnight / step_ms),
    tick: (index) => (step_ms >= DAY_MS || time(edges_ms[index]) === "00:00" ? day : time)(edges_ms[index]),
    title(index) {
      const [start, end] = edges_ms.slice(index, index + 2);
      if (step_ms < DAY_MS) return `${date(start)}, ${time(start)} to ${time(end)}`;
      return step_ms > DAY_MS ? `${date(start)} to ${date(end - 1)}` : date(start);
    },
    notes: (index) => [`${dollars(cost_usd[index])} for ${count(calls[index], "call")}`, errors[index] && `${whole(errors[index])} failed`],
  };
}
