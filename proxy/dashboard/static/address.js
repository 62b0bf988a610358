// What a page shows is all in its address, so that a link, a reload and Back give the same page.

export function address() {
  const [path, query] = location.hash.slice(1).split(/\?(.*)/s);
  return { path: path || "/", parameters: Object.fromEntries(new URLSearchParams(query)) };
}

export function link(path, parameters) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return `#${path}${query && "?"}${query}`;
}

/** The present address with some parameters changed. An empty one is left out. */
export function changed(parameters) {
  const now = address();
  return link(now.path, { ...now.parameters, ...parameters });
}

/** Takes the token out of a sign-in address, so that it stays in neither the address bar nor the way back. */
export function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token !== null) history.replaceState(null, "", "#/");
  return token;
}

export const linkTo = (name) => link("/conversation", { name });
