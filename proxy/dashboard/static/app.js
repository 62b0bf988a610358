// Chooses the page from the address, keeps it fresh, and says how to sign in.

import { address, link, takeToken } from "./address.js";
import { ApiError, TOKEN, forgetToken, hasToken, isBehind, isWithheld, signIn } from "./api.js";
import { conversationPage } from "./conversation.js";
import { h, put } from "./dom.js";
import { answered, failed, pauseMs, startOver } from "./freshness.js";
import { overviewPage } from "./overview.js";
import { forgetPlace, keepPlace, placeAt, returnTo } from "./place.js";

const THEMES = ["auto", "light", "dark"];
const [main, theme, signedOut, signOut] = ["page", "theme", "signed-out", "sign-out"].map((id) => document.getElementById(id));

// A page is {element, wanted, load(parameters) -> data, draw(data)}. `wanted` has the lengths of its lists.
let page, hash, timer;
let place = null;
let latest = 0;

async function arrive() {
  const token = takeToken();
  if (token !== null && (await signIn(token))) page = null;
  route();
}

function route() {
  const { path, parameters } = address();
  const name = path === "/conversation" ? parameters.name || "last" : null;
  const [left, previous] = [hash, page];
  hash = link(path, parameters);
  if (!page || page.name !== name) {
    leave(left);
    page = { ...(name === null ? overviewPage(refresh) : conversationPage(name, refresh)), name };
    place = placeAt(hash);
    Object.assign(page.wanted, place?.wanted);
    put(main, page.element);
    scrollTo(0, 0);
    if (previous) main.focus({ preventScroll: true });
  }
  main.dataset.view = "loading";
  main.setAttribute("aria-busy", "true");
  startOver();
  refresh();
}

function leave(left) {
  if (page && !place) keepPlace(left, page.wanted);
}

async function refresh() {
  clearTimeout(timer);
  if (!page) return;
  const [mine, started] = [++latest, performance.now()];
  try {
    const data = await page.load(address().parameters);
    if (mine !== latest) return;
    main.dataset.view = "drawn";
    signedOut.hidden = !isWithheld();
    signOut.hidden = isWithheld() || !hasToken();
    page.draw(data);
    answered(performance.now() - started);
    if (isBehind()) failed("Behind", "The ledger cannot be written just now. Calls go on, and wait to be counted here.", false);
    if (place) returnTo(place);
    place = null;
  } catch (fault) {
    if (mine !== latest) return;
    if (!(fault instanceof ApiError)) console.error(fault);
    if (fault.status === 401) return askForToken();
    // What is on the page belongs to another period or filter.
    if (main.dataset.view === "loading") main.dataset.view = "failed";
    failed(fault.status === 0 ? "Offline" : "Not updating", fault.message);
  } finally {
    if (mine === latest) main.removeAttribute("aria-busy");
  }
  timer = setTimeout(() => document.hidden || refresh(), pauseMs());
}

function askForToken() {
  page = null;
  signedOut.hidden = signOut.hidden = true;
  failed("Locked");
  const input = h("input", { type: "password", id: "token", required: true, autocomplete: "off" });
  const verdict = h("p.bad", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    if (await signIn(input.value.trim())) route();
    else put(verdict, "That token was not accepted.");
  };
  put(main, h("form.card.alone", { onsubmit },
    h("h1", {}, "This page is locked"),
    h("p", {}, "To sign in, run ", h("code", {}, "pleat dashboard"), " where Pleat runs."),
    h("label.soft", { for: "token" }, "Or enter the admin token. This browser keeps it until you sign out."),
    h("div.field", {}, input, h("button.primary", {}, "Unlock")),
    verdict));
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
history.scrollRestoration = "manual";
addEventListener("hashchange", arrive);
signOut.addEventListener("click", () => {
  forgetToken();
  location.reload();
});
// Another tab has signed in or out, and what this one has drawn no longer fits.
addEventListener("storage", ({ key }) => key === TOKEN && location.reload());
addEventListener("pagehide", () => leave(hash));
document.querySelector(".brand").addEventListener("click", () => forgetPlace("#/"));
main.addEventListener("click", (event) => {
  const followed = event.target.closest("a");
  // Safari does not focus a link that is clicked, and the way back goes by the focus.
  followed?.focus({ preventScroll: true });
  if (followed && !followed.matches(".back")) forgetPlace(followed.getAttribute("href"));
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
arrive();
