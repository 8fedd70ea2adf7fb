// A page's filters and page numbers live in its address, so that Back and bookmarks keep them.

export const fromUrl = (name) => new URLSearchParams(location.search).get(name) ?? "";
export const listFromUrl = (name) => [...new Set(fromUrl(name).split(",").filter(Boolean))];
export const offsetFromUrl = (name) => Math.min(Math.max(parseInt(fromUrl(name)) || 0, 0), 1e9);

/** An empty value, or 0, is taken out of the address. */
export function saveInUrl(values) {
  const url = new URL(location);
  for (const [name, value] of Object.entries(values)) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  history.replaceState(null, "", url);
}
