// The buttons that stop and resume calls. A target is {per, subject}, and `per` may be "total".

import { isWithheld, post } from "./api.js";
import { h } from "./dom.js";
import { moment } from "./format.js";
import { conversationLink, label } from "./parts.js";

const EFFECT = "Calls in flight finish. New ones are refused, as by a spent budget, until you resume.";

export const isStopped = (stops, { per, subject }) => stops.some((stop) => stop.per === per && stop.subject === subject);
const described = ({ per, subject }) => (per === "total" ? "all calls" : per === "conversation" ? "this conversation" : `the ${per} “${subject}”`);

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

function confirmStop(target, refresh) {
  const stop = (event) => {
    close(event);
    change("stop", target, refresh);
  };
  dialog(h("h2.wrap", {}, `Stop ${described(target)}?`), h("p.soft", {}, EFFECT),
    h("div.field", {}, h("button", { onclick: close }, "Cancel"), h("button.danger", { onclick: stop }, "Stop")));
}

const resumeButton = (target, refresh, text) =>
  h("button", { type: "button", disabled: isWithheld(), "data-key": `${target.per} ${target.subject}`, onclick: () => change("resume", target, refresh) }, text);

/** Stops the target, or resumes it. More than one conversation is stopped only after a question. */
export function stopButton(target, stopped, refresh) {
  const whom = { total: " all calls", conversation: "" }[target.per] ?? ` this ${target.per}`;
  if (stopped) return resumeButton(target, refresh, `Resume${whom}`);
  const onclick = () => (target.per === "conversation" ? change("stop", target, refresh) : confirmStop(target, refresh));
  return h("button.danger", { type: "button", disabled: isWithheld(), "data-key": `${target.per} ${target.subject}`, onclick }, `Stop${whom}`);
}

/** A notice for each stop. Those of `withButtons` have a button elsewhere on the page. */
export function stopNotices(stops, withButtons, refresh) {
  const whom = ({ per, subject, title }) => (per === "conversation" ? conversationLink({ conversation: subject, title }) : label(subject));
  return stops.map((stop) => h("div.notice.bad.action", {},
    h("span", {},
      h("b", {}, stop.per === "total" ? "All calls are stopped" : [`The ${stop.per} “`, whom(stop), "” is stopped"]),
      ` since ${moment(stop.at_ms)}.`),
    !isStopped(withButtons, stop) && resumeButton(stop, refresh, stop.per === "total" ? "Resume everything" : "Resume")));
}
