"""The only code that uses the private parts of uvicorn and aiohttp, which it does to save CPU.

Each module checks itself at start-up. If the check fails, only public interfaces are used.
"""
