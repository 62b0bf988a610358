// Where the reader was at each address: how long its lists were, how far down, and on which link.

const STORAGE_KEY = "pleat-places";
const MOST_PLACES = 30;

const places = () => new Map(JSON.parse(sessionStorage.getItem(STORAGE_KEY)));
const store = (all) => sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...all].slice(-MOST_PLACES)));

export const placeAt = (hash) => places().get(hash);

/** The address of the overview as it was last left, for the way back to it. */
export const lastOverview = () => [...places().keys()].findLast((hash) => !hash.startsWith("#/conversation")) ?? "#/";

export function forgetPlace(hash) {
  const all = places();
  all.delete(hash);
  store(all);
}

export function keepPlace(hash, wanted) {
  const followed = document.activeElement.closest("main .item a");
  const anchor = followed && { list: followed.closest("[id]").id, href: followed.getAttribute("href"), top: followed.getBoundingClientRect().top };
  forgetPlace(hash);
  store(places().set(hash, { wanted, scrollY, anchor }));
}

/** A row may have moved since, so the link that was followed goes before the distance. */
export function returnTo({ scrollY, anchor }) {
  const links = [...(document.getElementById(anchor?.list)?.querySelectorAll("a") ?? [])];
  const followed = links.find((each) => each.getAttribute("href") === anchor.href);
  if (!followed) return scrollTo(0, scrollY);
  followed.focus({ preventScroll: true });
  scrollBy(0, followed.getBoundingClientRect().top - anchor.top);
}
