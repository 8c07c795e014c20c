"""The read-only backend for a store on an HTTP server."""

from functools import cache
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import urllib3

from vnpipe.errors import InputError, VnpipeError
from vnpipe.stores.backends.base import ProcessLocal, format_range_header

RETRIES = urllib3.Retry(6, backoff_factor=0.5, status_forcelist=[429, 500, 502, 503, 504])
_MAX_REDIRECTS = 10


class _HttpClient:
    """Follows redirects itself, because each origin may need a different proxy."""

    def __init__(self) -> None:
        self._get_pool = cache(_create_pool)

    def fetch_url(self, url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        for _ in range(_MAX_REDIRECTS):
            pool = self._get_pool(*urlsplit(url)[:2])
            response = pool.request("GET", url, headers=headers, retries=RETRIES, redirect=False)
            if not (location := response.get_redirect_location()):
                return response
            url = urljoin(url, location)
        raise urllib3.exceptions.HTTPError(f"more than {_MAX_REDIRECTS} redirects")


def _create_pool(scheme: str, host: str) -> urllib3.PoolManager:
    """Return a pool that applies `https_proxy`, `http_proxy`, `all_proxy` and `no_proxy`."""
    proxies = getproxies_environment()
    address = proxies.get(scheme) or proxies.get("all")
    if not address or proxy_bypass_environment(host, proxies):
        return urllib3.PoolManager(maxsize=32, timeout=30)
    try:
        proxy = urllib3.util.parse_url(address if "://" in address else f"http://{address}")
        headers = urllib3.make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth))
        url = proxy._replace(auth=None).url
        return urllib3.ProxyManager(url, proxy_headers=headers, maxsize=32, timeout=30)
    except ValueError:  # the error's message may contain the proxy's password
        raise InputError(f"Set {scheme}_proxy to an http:// or https:// URL.") from None


class HttpBackend:
    def __init__(self, url: str) -> None:
        self._url, self._client = url.rstrip("/"), ProcessLocal(_HttpClient)

    def __str__(self) -> str:
        return self._url

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        headers = {"Range": format_range_header(start, stop)} if start or stop else {}
        try:
            response = self._client().fetch_url(f"{self}/{key}", headers)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            raise VnpipeError(
                f"Can't fetch {key} from {urlsplit(self._url).netloc}: {cause}"
            ) from None
        match response.status:
            case 200:  # also from a server that ignores ranges
                return response.data[start:stop]
            case 206:
                return response.data
            case 416:  # the range is past the file's end
                return b""
            case 404 | 410:
                raise FileNotFoundError(key)
        raise VnpipeError(f"Can't read {self}/{key}: HTTP {response.status} {response.reason}.")
