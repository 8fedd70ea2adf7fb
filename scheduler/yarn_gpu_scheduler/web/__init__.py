"""The web dashboard. Only `site`, `gateway` and `downloads` import aiohttp."""
