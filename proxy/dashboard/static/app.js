// Chooses the page from the address, keeps it fresh, and asks for the admin token when the API does.

import { ApiError, hasToken, setToken } from "./api.js";
import { conversationPage } from "./conversation.js";
import { h, put } from "./dom.js";
import { overviewPage } from "./overview.js";

const REFRESH_MS = 2000;
const THEMES = ["auto", "light", "dark"];
const [main, status, trouble, theme] = ["page", "status", "trouble", "theme"].map((id) => document.getElementById(id));

// A page is {path, element, load(parameters) -> data, draw(data)}.
let page, timer;
let latest = 0;

function address() {
  const [path, query] = location.hash.slice(1).split(/\?(.*)/s);
  return { path, parameters: Object.fromEntries(new URLSearchParams(query)) };
}

function route() {
  const { path, parameters } = address();
  const name = path === "/conversation" ? (parameters.name ?? "last") : null;
  if (!page || page.name !== name) {
    const moved = Boolean(page);
    page = { ...(name === null ? overviewPage(refresh) : conversationPage(name, refresh)), name };
    put(main, page.element);
    scrollTo(0, 0);
    if (moved) main.focus({ preventScroll: true });
  }
  main.setAttribute("aria-busy", "true");
  refresh();
}

async function refresh() {
  clearTimeout(timer);
  if (!page) return;
  const [mine, started] = [++latest, performance.now()];
  try {
    const data = await page.load(address().parameters);
    if (mine !== latest) return;
    page.draw(data);
    report("Live");
  } catch (fault) {
    if (mine !== latest) return;
    if (!(fault instanceof ApiError)) console.error(fault);
    if (fault.status === 401) return askForToken();
    report(fault.status ? "Not updating" : "Offline", fault.message);
  }
  // The slower the answers, the rarer the questions: an open tab never takes much of the server's time.
  timer = setTimeout(() => document.hidden || refresh(), Math.max(REFRESH_MS, 10 * (performance.now() - started)));
}

function report(state, problem = "") {
  main.removeAttribute("aria-busy");
  if (status.textContent !== state) status.textContent = state;
  status.dataset.state = state;
  if (trouble.textContent !== problem) trouble.textContent = problem;
  trouble.hidden = !problem;
}

function askForToken() {
  page = null;
  report("Locked");
  const input = h("input", { type: "password", id: "token", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(input.value.trim());
    route();
  };
  put(main, h("form.card.alone", { onsubmit },
    h("h1", {}, "This dashboard is locked"),
    h("label.soft", { for: "token" }, "Enter the admin token that Pleat was started with. It is kept until you close this tab."),
    h("div.field", {}, input, h("button.primary", {}, "Unlock")),
    hasToken() && h("p.bad", { role: "alert" }, "That token was not accepted.")));
  input.focus();
}

function setTheme(name) {
  document.documentElement.dataset.theme = name;
  theme.textContent = `Theme: ${name}`;
}

theme.addEventListener("click", () => {
  const next = THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length];
  localStorage.setItem("pleat-theme", next);
  setTheme(next);
});
setTheme(localStorage.getItem("pleat-theme") ?? "auto");
addEventListener("hashchange", route);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
route();
