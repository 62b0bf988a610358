// The avoidable costs, each with its remedy.

import { h } from "./dom.js";
import { count, dollars } from "./format.js";
import { conversationLink } from "./parts.js";

const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

export const findingList = (findings, { linked }) =>
  h("ul.findings", {}, findings.map((finding) => h("li.item", {},
    h("div.line", {}, h("strong.wrap", {}, finding.title), h("b.warn", {}, dollars(finding.cost_usd))),
    h("p.soft.small.wrap", {},
      count(finding.calls, "call"),
      finding.detail && ` · ${finding.detail}`,
      linked && finding.conversation && [" · ", conversationLink({ ...finding, title: "Latest example" })]),
    h("p.wrap", {}, withCode(finding.remedy)))));
