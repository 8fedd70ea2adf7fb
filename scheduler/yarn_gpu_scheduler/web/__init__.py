"""The web dashboard. aiohttp is slow to import, so `dashboard` loads `site` only when needed."""
