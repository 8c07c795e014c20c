"""S3, HTTP and proxy servers on loopback, with simulated network faults."""

import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, ThreadingTCPServer

import trustme

# Not `moto.server`, whose dispatcher lists the directories of all its services for each request.
S3_SERVER_SCRIPT = """
import sys
from moto.server import create_backend_app
from werkzeug.serving import make_server

make_server("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), threaded=True).serve_forever()
"""


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def run_server(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def run_s3_server():
    port = find_free_port()
    arguments = [sys.executable, "-c", S3_SERVER_SCRIPT, str(port)]
    with subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


class RelayHandler(BaseRequestHandler):
    """Forwards to `server.target_port`, and closes connections when `remaining_bytes` reaches 0."""

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as upstream:
            for connection in upstream, self.request:  # Nagle's algorithm adds 40 ms to a request
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(
                target=self.copy_bytes, args=[upstream, self.request], daemon=True
            ).start()
            self.copy_bytes(self.request, upstream)

    def copy_bytes(self, source, destination):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self.server.remaining_bytes > 0:
                self.server.remaining_bytes -= len(data)
                destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)


def start_relay(port):
    server = ThreadingTCPServer(("127.0.0.1", 0), RelayHandler)
    server.target_port, server.remaining_bytes = port, float("inf")
    return run_server(server)


class FlakyFileHandler(SimpleHTTPRequestHandler):
    """Serves files, but returns 503 for every tenth request."""

    def do_GET(self):
        self.server.requests.append(self.path)
        if len(self.server.requests) % 10:
            super().do_GET()
        else:
            self.send_error(503)

    do_PUT = do_GET

    def log_message(self, *_):
        pass


def create_http_server(directory, handler=None):
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), handler or partial(FlakyFileHandler, directory=directory)
    )
    server.requests = []
    return server


def start_https_server(directory, ca_path, handler=None):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(ca_path)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server = create_http_server(directory, handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    return run_server(server)


class ProxyHandler(BaseHTTPRequestHandler):
    """Tunnels every CONNECT to `server.target_port` on loopback, and records the requests."""

    def do_CONNECT(self):
        self.server.requests.append((self.path, self.headers["Proxy-Authorization"]))
        self.send_response(200)
        self.end_headers()
        RelayHandler(self.request, self.client_address, self.server)

    def log_message(self, *_):
        pass


def start_proxy(target_port):
    server = ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler)
    server.target_port, server.remaining_bytes, server.requests = target_port, float("inf"), []
    return run_server(server)


class StallingS3Handler(BaseHTTPRequestHandler):
    """Stalls halfway through its first body, and records the headers of each request."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append(self.headers)
        self.send_response(200)
        self.send_header("Content-Length", "8")
        self.end_headers()
        self.wfile.write(b"complete" if len(self.server.requests) > 1 else b"comp")

    def do_PUT(self):
        self.server.requests.append(self.headers)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
