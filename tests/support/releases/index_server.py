"""A package index on loopback, with invented wheels of cuDNN."""

import base64
import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from support.releases.invented_headers import renumbered


def wheel_name(version, build=""):
    return f"nvidia_cudnn_cu12-{version}{build and '-'}{build}-py3-none-any.whl"


def wheel(headers, version):
    content, info = io.BytesIO(), f"nvidia_cudnn_cu12-{version}.dist-info"
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for header in headers.glob("*.h"):
            archive.writestr(f"nvidia/cudnn/include/{header.name}", renumbered(header.read_text(), version))
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: nvidia-cudnn-cu12\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    return content.getvalue()


class Index(ThreadingHTTPServer):
    """It also answers a request that names a whole URL, and so serves as a proxy."""

    def __init__(self, headers, versions, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.wheels = {wheel_name(version): wheel(headers, version) for version in versions}
        # Some releases of pip cannot check the certificate of a bare address.
        self.origin = f"{'https://localhost' if tls else 'http://127.0.0.1'}:{self.server_port}"
        self.url = f"{self.origin}/simple"
        self.login, self.yanked, self.is_down = None, set(), False
        self.hashes = {}  # by wheel name, in place of the true one
        self.busy = 0  # how many requests for a wheel get a 429
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def link(self, name):
        digest = self.hashes.get(name) or hashlib.sha256(self.wheels[name]).hexdigest()
        return f'<a href="/files/{name}#sha256={digest}"{" data-yanked=x" * (name in self.yanked)}>{name}</a>'

    def handle_error(self, request, address):
        pass  # a client that does not trust the certificate hangs up


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index, path = self.server, urlsplit(self.path).path
        index.requests.append(self.path)
        if index.is_down:
            return self.reply(403)
        if index.login and self.headers["Authorization"] != f"Basic {base64.b64encode(index.login.encode()).decode()}":
            return self.reply(401)
        if path == "/simple/nvidia-cudnn-cu12/":
            links = map(index.link, index.wheels)
            return self.reply(200, f"<!DOCTYPE html>{''.join(links)}".encode(), {"Content-Type": "text/html"})
        content = index.wheels.get(path.removeprefix("/files/"))
        if content is None:
            return self.reply(404)
        if index.busy:
            index.busy -= 1
            return self.reply(429, headers={"Retry-After": 0})
        return self.reply(200, content)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
