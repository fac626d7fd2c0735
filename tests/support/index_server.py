"""A package index on loopback, with invented wheels of cuDNN."""

import base64
import io
import random
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from support.invented_headers import renumbered

LIBRARY = random.Random(0).randbytes(4 << 20)  # so that, as in a real wheel, the headers are a small part


def wheel_name(version):
    return f"nvidia_cudnn_cu12-{version}-py3-none-any.whl"


def wheel(headers, version):
    content, info = io.BytesIO(), f"nvidia_cudnn_cu12-{version}.dist-info"
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for header in headers.glob("*.h"):
            archive.writestr(f"nvidia/cudnn/include/{header.name}", renumbered(header.read_text(), version))
        archive.writestr("nvidia/cudnn/lib/libcudnn.so.9", LIBRARY, zipfile.ZIP_STORED)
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
        self.ranges, self.login, self.yanked, self.is_down = "served", None, set(), False
        self.requests, self.sent = [], 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, address):
        pass  # a client hangs up on a whole file when it asked for a range


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index, path = self.server, urlsplit(self.path).path
        index.requests.append(self.path)
        if index.is_down:
            return self.reply(403)
        if index.login and self.headers["Authorization"] != f"Basic {base64.b64encode(index.login.encode()).decode()}":
            return self.reply(401)
        if path == "/simple/nvidia-cudnn-cu12/":
            links = [f'<a href="/files/{n}"{" data-yanked=x" * (n in index.yanked)}>{n}</a>' for n in index.wheels]
            return self.reply(200, f"<!DOCTYPE html>{''.join(links)}".encode(), {"Content-Type": "text/html"})
        content = index.wheels.get(path.removeprefix("/files/"))
        if content is None:
            return self.reply(404)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not wanted or index.ranges == "ignored" or (index.ranges == "first only" and wanted[1] != "0"):
            return self.reply(200, content)
        if index.ranges == "refused":
            return self.reply(501)
        first, last = map(int, wanted.groups())
        return self.reply(206, content[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(content)}"})

    def reply(self, status, body=b"", headers=None):
        self.server.sent += len(body)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
