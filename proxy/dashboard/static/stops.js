// The buttons that stop and resume calls. A target is {per, subject}, and `per` may be "total".

import { isWithheld, post } from "./api.js";
import { h } from "./dom.js";
import { moment, words } from "./format.js";
import { conversationLink, label } from "./parts.js";

const EFFECT = "Calls in flight finish. New ones are refused, as by a spent budget, until you resume.";

export const isStopped = (stops, { per, subject }) => stops.some((stop) => stop.per === per && stop.subject === subject);
const described = ({ per, subject }) => (per === "total" ? "all calls" : per === "conversation" ? "this conversation" : `the ${words(per)} “${subject}”`);

function dialog(...children) {
  const opened = h("dialog.card", { onclose: () => opened.remove() }, children);
  document.body.append(opened);
  opened.showModal();
}

const close = (event) => event.target.closest("dialog").close();

async function change(route, { per, subject }, refresh) {
  try {
    await post(route, per === "total" ? { all: true } : { [per]: subject });
  } catch (fault) {
    dialog(h("h2", {}, `Could not ${route}`), h("p.bad", {}, fault.message), h("div.field", {}, h("button", { onclick: close }, "Close")));
  }
  refresh();
}

function ask(question, explanation, verb, act) {
  const onclick = (event) => {
    close(event);
    act();
  };
  dialog(h("h2.wrap", {}, question), explanation,
    h("div.field", {}, h("button", { onclick: close }, "Cancel"), h("button.danger", { onclick }, verb)));
}

/** The second click of a double one would land on the button that has taken the first one's place. */
const button = (selector, target, text, act) =>
  h(selector, { type: "button", disabled: isWithheld(), "data-key": `${target.per} ${target.subject}`, onclick: ({ detail }) => detail > 1 || act() }, text);

const whom = ({ per, subject, title }) => (per === "conversation" ? conversationLink({ conversation: subject, title }) : label(subject));

/** Resuming everything lifts all `stops`, so it first names any others. */
function resumeButton(target, stops, refresh, text) {
  const resume = () => change("resume", target, refresh);
  const lifted = h("ul", {}, stops.map((stop) => h("li.wrap", {}, stop.per === "total" ? "All calls" : [`The ${words(stop.per)} `, label(stop.title || stop.subject)])));
  return button("button", target, text, target.per === "total" && stops.length > 1 ? () => ask("Lift all of these stops?", lifted, "Lift them", resume) : resume);
}

/** Stops the target, or resumes it. More than one conversation is stopped only after a question. */
export function stopButton(target, stops, refresh) {
  const object = { total: " all calls", conversation: "" }[target.per] ?? ` this ${words(target.per)}`;
  if (isStopped(stops, target)) return resumeButton(target, stops, refresh, `Resume${object}`);
  const stop = () => change("stop", target, refresh);
  return button("button.danger", target, `Stop${object}`,
    target.per === "conversation" ? stop : () => ask(`Stop ${described(target)}?`, h("p.soft", {}, EFFECT), "Stop", stop));
}

/** A notice for each of the `shown` stops. Those of `withButtons` have a button elsewhere on the page. */
export const stopNotices = (shown, stops, withButtons, refresh) => shown.map((stop) => h("div.notice.bad.action", {},
  h("span", {},
    h("b", {}, stop.per === "total" ? "All calls are stopped" : [`The ${words(stop.per)} “`, whom(stop), "” is stopped"]),
    ` since ${moment(stop.at_ms)}.`),
  !isStopped(withButtons, stop) && resumeButton(stop, stops, refresh, stop.per === "total" ? "Resume everything" : "Resume")));
