"""The web dashboard. Only `site` and `gateway` import aiohttp."""
