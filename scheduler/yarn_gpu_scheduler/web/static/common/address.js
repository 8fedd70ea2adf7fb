// A page's filters and page numbers live in its address, so that Back and bookmarks keep them.

export const recalled = (name) => new URLSearchParams(location.search).get(name) ?? "";
export const recalledList = (name) => [...new Set(recalled(name).split(",").filter(Boolean))];
export const recalledOffset = (name) => Math.min(Math.max(parseInt(recalled(name)) || 0, 0), 1e9);

/** An empty value, or 0, is taken out of the address. */
export function remember(values) {
  const url = new URL(location);
  for (const [name, value] of Object.entries(values)) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  history.replaceState(null, "", url);
}
