"""Validating and opening a live source, and redacting the credentials in its URL."""

import errno
import os
import re

import av
import certifi
from av.container import InputContainer

from vnpipe.detection.sources.hls import HlsDownloader
from vnpipe.errors import InputError
from vnpipe.pipeline.media.containers.demuxing import DEMUXERS

STANDARD_INPUT = "-"

_SCHEMES = ("http", "https", "rtmp", "rtmps", "rtp", "rtsp", "rtsps", "tcp", "udp")
_URL_OPTIONS = {
    # No `file`: a playlist that a server sends must not reach the local disk.
    "protocol_whitelist": ",".join([*_SCHEMES, "tls", "crypto"]),
    "format_whitelist": f"{DEMUXERS},hls,rtp,rtsp,sdp",
    "tls_verify": "1",
    "rtsp_flags": "prefer_tcp",  # RTP over UDP does not pass through NAT
}
_PIPE_OPTIONS = {"protocol_whitelist": "pipe", "format_whitelist": DEMUXERS}
_URL = re.compile(
    r"(?:(?P<userinfo>[^/?#]*)@)?"
    r"(?P<host>(?P<address>\d+(?:\.\d+){3}|\[[\da-f:.]+\]|localhost)|[\w.-]+)(?P<port>:\d{1,5})?"
    r"(?P<rest>[/?#].*)?",
    re.IGNORECASE | re.DOTALL,
)


def check_source(source: str) -> None:
    """Raise `InputError` unless `source` is standard input or a URL of a supported protocol."""
    scheme, separator, _ = source.partition("://")
    if source != STANDARD_INPUT and not (separator and scheme.lower() in _SCHEMES):
        raise InputError(
            f"A live source is - for standard input, or a URL of one of {', '.join(_SCHEMES)}. "
            "For another protocol, use a pipe: ffmpeg -i URL -c copy -f mpegts - | vnpipe ..."
        )


def open_stream(source: str, timeout_seconds: float) -> InputContainer:
    """Open a source that `check_source` accepts. Standard input has no timeout."""
    if source == STANDARD_INPUT:
        return av.open("pipe:0", options=_PIPE_OPTIONS)
    scheme, _, rest = source.partition("://")
    # The GnuTLS in PyAV's wheel looks for certificates only in Red Hat's default location.
    ca_file = os.environ.get("SSL_CERT_FILE") or certifi.where()
    url, options = f"{scheme.lower()}://{rest}", _URL_OPTIONS | {"ca_file": ca_file}
    if not url.startswith("https://"):
        return av.open(url, options=options, timeout=timeout_seconds)
    # A playlist whose files fail certificate verification gives these errors, or no streams.
    try:
        container = av.open(url, options=options, timeout=timeout_seconds)
        if len(container.streams):
            return container
        container.close()
    except av.FFmpegError as error:
        if error.errno != errno.EIO and not isinstance(error, av.InvalidDataError):
            raise
    return av.open(
        url,
        "r",
        "hls",
        options | {"http_persistent": "0"},  # it requires FFmpeg's own HTTP connection
        timeout=timeout_seconds,
        io_open=HlsDownloader(ca_file, timeout_seconds).open_url,
    )


def redact_url(source: str) -> str:
    """Return only the scheme, host and port: every other part of a URL may contain a password.

    An unescaped password may contain `/` or `@`, and so look like a host or a port. A host or port
    that could be part of a password is omitted too.
    """
    if source == STANDARD_INPUT:
        return "standard input"
    scheme, _, remainder = source.partition("://")
    url = _URL.fullmatch(remainder)
    if url is None:
        return f"{scheme}://"
    is_ambiguous = "@" in (url["rest"] or "") or "=" in (url["userinfo"] or "")
    if url["address"] or not is_ambiguous:
        return f"{scheme}://{url['host']}{url['port'] or ''}"
    return f"{scheme}://{url['host'] if url['userinfo'] is None else ''}"
