"""Files on web servers, whose passing failures are tried again. S3's client does so itself."""

import asyncio
from typing import Any

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

PAUSES = (0.1, 0.4, 1.6, 6.4)  # seconds: enough for a server to restart behind its proxy
_PASSING = (429, 500, 502, 503, 504)


async def _retry(request: aiohttp.ClientRequest, send: Any) -> aiohttp.ClientResponse:
    for pause in (0, *PAUSES):
        await asyncio.sleep(pause)
        if (response := await send(request)).status not in _PASSING:
            return response
        response.release()
    # fsspec takes any status or error of aiohttp's for a file that does not exist.
    raise OSError(f"the server answered {response.status} {len(PAUSES) + 1} times. Try again later")


async def _session(**options: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(middlewares=[*options.pop("middlewares", ()), _retry], **options)


class WebFileSystem(HTTPFileSystem):
    """A subclass, because zarr copies a file system through JSON, which holds no function."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"get_client": _session} | options)

    async def _info(self, url: str, **options: Any) -> dict[str, Any]:
        try:
            return await super()._info(url, **options)
        except FileNotFoundError as error:
            if error.__cause__ is None or isinstance(error.__cause__, aiohttp.ClientResponseError):
                raise
            raise error.__cause__ from None  # the server is down, which says nothing of the file
