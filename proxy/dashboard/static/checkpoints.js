// A conversation's checkpoints. Each fetches its text when it is opened, and stays open as others arrive.

import { get, isWithheld } from "./api.js";
import { h, put } from "./dom.js";
import { count, moment, percent, short, whole, words } from "./format.js";
import { chip, nothing } from "./parts.js";

const METHODS = {
  media: ["Old images only", "good"],
  summary: ["Summary", "good"],
  digest: ["Outline", ""],
  window: ["Sliding window", "warn"],
  clip: ["Clipped", "warn"],
  recall: ["Unfolded", ""],
};
const TRIGGERS = {
  request: "asked for",
  unchanged: "a result pointed at it",
  "failed edit": "an edit failed",
  file: "the file came up again",
  instruction: "the instruction came up again",
  recall: "the user's message bears on it",
};
const why = ({ trigger }) => TRIGGERS[trigger] ?? trigger;

/** Compactions come first. Unfoldings can be many, so they are in a list that opens. */
export function checkpointList() {
  const [compactions, unfoldings, summary, none] = [h("div"), h("div"), h("summary.soft"), nothing("None. Nothing in this conversation has been folded.")];
  const rest = h("details", { hidden: true }, summary, unfoldings);
  const entries = new Map();

  function fill(list, checkpoints) {
    const wanted = checkpoints.map((each) => {
      const key = JSON.stringify([each.id, each.number, each.thread]);
      return entries.get(key) ?? entries.set(key, entry(each)).get(key);
    });
    const shown = [...list.children];
    if (shown.every((element, index) => element === wanted[index])) list.append(...wanted.slice(shown.length));
    else put(list, wanted);
  }

  function update(checkpoints) {
    const { recall = [], other = [] } = Object.groupBy(checkpoints, ({ method }) => (method === "recall" ? "recall" : "other"));
    fill(compactions, other);
    fill(unfoldings, recall);
    summary.textContent = count(recall.length, "unfolding");
    [rest.hidden, none.hidden] = [!recall.length, checkpoints.length > 0];
  }

  return { element: h("div", { id: "checkpoints" }, none, compactions, rest), update };
}

function entry(checkpoint) {
  const { number, thread, method, turn, tokens_before, tokens_after, topics, recalled, shadow } = checkpoint;
  const [name, tone] = METHODS[method] ?? [method[0].toUpperCase() + method.slice(1), ""];
  const effect = method === "recall"
    ? [...new Set(recalled.map(why))].join(", ")
    : [`${short(tokens_before)} → ${short(tokens_after)} tokens `, tokens_after < tokens_before && h("b", {}, `−${percent(1 - tokens_after / tokens_before)}`)];
  const body = h("div.opened");
  const ontoggle = (event) => event.target.open && !body.querySelector("pre") && open(body, checkpoint);
  return h("details.checkpoint", { ontoggle },
    h("summary", {},
      h("span.soft", {}, `${number}`), h("b.turn", {}, `Turn ${turn}`), thread && chip(thread), chip(shadow ? `${name}, shadow` : name, tone),
      h("span.effect", {}, effect),
      h("span.soft.topics", {}, (method === "recall" ? recalled.map(({ source }) => source) : topics).filter(Boolean).join(", "))),
    body);
}

async function open(body, { id, at_ms, reason, messages_before, messages_after, topics, recalled, shadow }) {
  if (isWithheld()) return put(body, nothing("Sign in to read this checkpoint."));
  put(body, nothing("Loading…"));
  try {
    const { text } = await get("checkpoint", { id });
    const facts = `${moment(at_ms)} · ${words(reason)} · ${whole(messages_before)} → ${count(messages_after, "message")}`;
    put(body,
      h("div.chips", {}, h("span.soft.small", {}, facts), topics.map((topic) => chip(topic))),
      recalled.length > 0 && h("ul.recalled", {}, recalled.map((item) =>
        h("li.wrap", {}, h("bdi", {}, String(item.source)),
          h("span.soft", {}, ` · ${why(item)}`, item.score !== null && ` · score ${Number(item.score).toFixed(2)}`)))),
      h("p.soft.small", {}, `What Pleat ${shadow ? "would have written" : "wrote"} for the model, exactly:`),
      h("pre.exact", { tabindex: 0 }, text));
  } catch (fault) {
    put(body, h("p.bad", {}, fault.message));
  }
}
