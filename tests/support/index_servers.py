"""Indexes and proxies on loopback that misbehave on request, and real pip to try them with."""

import base64
import hashlib
import json
import os
import random
import re
import select
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import trustme

from support.toy_releases import host_files, wheel_bytes

PAGE = "/simple/toy/"
WHEEL = "/files/toy-1.0-py3-none-any.whl"


@cache  # a zip holds the time, and the digest on the page must stay true
def toy_wheel(version):
    """One that pip accepts, and whose source lies further from its end than one request reads."""
    info = f"toy-{version}.dist-info"
    files = host_files(version, {"mod.py": "X = 1", "_C.so": random.Random(0).randbytes(2**18)})
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: toy\nVersion: {version}\n"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    return wheel_bytes(files)


def basic(credentials):
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        self.route = urlsplit(self.path).path
        self.server.requests.append(self)
        with suppress(ConnectionError):  # a client may leave an answer unread
            self.server.answer(self)

    do_CONNECT = do_GET

    @property
    def count(self):
        """How many requests for this path have come, with this one."""
        return sum(request.route == self.route for request in self.server.requests)

    def reply(self, status, body=b"", headers=(), cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def redirect(self, location):
        self.reply(302, headers={"Location": location})

    def page(self, text, kind="text/html"):
        self.reply(200, text.encode(), {"Content-Type": kind})

    def serve(self, version="1.0", ranges=True, cut=False):
        """Answer as a healthy index with one release."""
        body = toy_wheel(version)
        if self.route.endswith("/toy/"):
            digest = hashlib.sha256(body).hexdigest()
            self.page(f'<a href="{WHEEL.replace("1.0", version)}#sha256={digest}">toy</a>')
        elif not (self.route.endswith(".whl") and "/files/" in self.route):
            self.reply(404)
        elif ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            start, end = int(asked[1]), int(asked[2] or len(body) - 1)
            part = {"Content-Range": f"bytes {start}-{end}/{len(body)}"}
            self.reply(206, body[start : end + 1], part, cut)
        else:
            self.reply(200, body, cut=cut)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, answer, context):
        super().__init__(("127.0.0.1", 0), Request)
        self.answer, self.requests = answer, []
        if context:
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.host = f"127.0.0.1:{self.server_port}"
        self.origin = f"{'https' if context else 'http'}://{self.host}"
        self.index = f"{self.origin}/simple"

    def index_for(self, credentials):
        return self.index.replace("//", f"//{credentials}@")


class Network(ExitStack):
    """The servers and files of one case."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.authority = folder, trustme.CA()
        self.bundle = self.file("authority.pem", self.authority.cert_pem.bytes())

    def file(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    def server(self, answer=Request.serve, *, tls=False, name="127.0.0.1", ask_client=False):
        context = None
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.authority.issue_cert(name).configure_cert(context)
            self.authority.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED if ask_client else ssl.CERT_NONE
        server = self.enter_context(Server(answer, context))
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        self.callback(server.shutdown)
        return server

    def closed_host(self):
        """A port of ours at which nothing listens."""
        held = self.enter_context(socket.socket())
        held.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{held.getsockname()[1]}"

    def proxy(self, credentials=None):
        """Whatever address is asked of it, a healthy index answers."""
        behind = self.server(tls=True)

        def answer(request):
            if credentials and request.headers["Proxy-Authorization"] != basic(credentials):
                request.reply(407)
            elif request.command == "GET":
                request.serve()
            else:
                request.reply(200)
                with socket.create_connection(behind.server_address) as far:
                    _relay(request.connection, far)

        return self.server(answer)


def _relay(near, far):
    while True:
        for end in select.select([near, far], [], [])[0]:
            if not (data := end.recv(2**16)):
                return
            (far if end is near else near).sendall(data)


class Pip:
    """``pip download``, forked from one process, since importing pip takes most of its time."""

    def __init__(self):
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.process = subprocess.Popen([sys.executable, "-m", __name__], **pipes)

    def download(self, requirement, folder):
        """The version that pip saves under this process's variables, or None; and what it says."""
        folder.mkdir()
        print(json.dumps([requirement, str(folder), dict(os.environ)]), file=self.process.stdin)
        self.process.stdin.flush()
        status = int(self.process.stdout.readline())
        said = (folder / "log").read_text()
        return None if status else next(folder.glob("*.whl")).name.split("-")[1], said


def _fork_pips():
    import pip._internal.commands.download
    import pip._internal.network.session
    import pip._internal.resolution.resolvelib.resolver  # noqa: F401
    from pip._internal.cli.main import main

    for line in sys.stdin:
        requirement, folder, environment = json.loads(line)
        if not os.fork():
            os.environ.clear()
            os.environ.update(environment)
            log = os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1)
            os.dup2(log, 2)
            options = ["--no-deps", "--no-input", "--no-cache-dir", "--disable-pip-version-check"]
            os._exit(main(["download", *options, "--dest", folder, requirement]))
        print(os.wait()[1], flush=True)


if __name__ == "__main__":
    _fork_pips()
