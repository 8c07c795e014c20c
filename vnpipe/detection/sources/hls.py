"""HLS over HTTPS, downloaded by Python: FFmpeg does not pass `ca_file` on to a playlist's files."""

import base64
import errno
import io
import re
import ssl
from http.client import HTTPException
from urllib.parse import unquote_to_bytes, urljoin, urlsplit
from urllib.request import Request, urlopen

from vnpipe.errors import ClipError

_MAX_FILE_BYTES = 256 << 20
_PLAYLIST_URI = re.compile(r'^[^#\s].*?(?=\s*$)|(?<=URI=")[^"]*', re.MULTILINE)


class HlsDownloader:
    """Downloads the playlists and segments of one connection, verifying certificates."""

    def __init__(self, ca_file: str, timeout_seconds: float) -> None:
        self._ssl_context = ssl.create_default_context(cafile=ca_file)
        self._timeout_seconds, self._is_first_file = timeout_seconds, True

    def open_url(self, url: str, _flags: int, options: dict[str, str]) -> io.BytesIO:
        """Download `url`, as PyAV's `io_open` callback. Errors omit `url`, which may be secret."""
        if not url.startswith("https://"):
            raise ClipError("its playlist names a file that is encrypted or not served by HTTPS")
        try:
            return io.BytesIO(self._download_file(url, options))
        except (OSError, ValueError, HTTPException) as error:
            reason = getattr(error, "reason", type(error).__name__)
            raise ConnectionError(errno.EIO, str(reason)) from None

    def _download_file(self, url: str, options: dict[str, str]) -> bytes:
        parts = urlsplit(url)
        userinfo, _, host = parts.netloc.rpartition("@")
        request = Request(parts._replace(netloc=host).geturl())
        if userinfo:
            credentials = base64.b64encode(unquote_to_bytes(userinfo)).decode()
            request.add_unredirected_header("Authorization", f"Basic {credentials}")
        if "end_offset" in options:
            last_byte = int(options["end_offset"]) - 1
            request.add_header("Range", f"bytes={options.get('offset', 0)}-{last_byte}")
        with urlopen(request, timeout=self._timeout_seconds, context=self._ssl_context) as response:
            data: bytes = response.read(7)
            is_playlist = data == b"#EXTM3U"
            if self._is_first_file and not is_playlist:
                raise ClipError("its response can't be read as a video or as an HLS playlist")
            self._is_first_file = False
            data += bytes(response.read(_MAX_FILE_BYTES))
        if not is_playlist or response.url == request.full_url:
            return data
        # FFmpeg would resolve relative URIs against the URL from before the redirect.
        playlist: str = _PLAYLIST_URI.sub(lambda uri: urljoin(response.url, uri[0]), data.decode())
        return playlist.encode()
