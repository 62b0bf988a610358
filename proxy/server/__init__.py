"""The aiohttp application and a call's path through it."""
