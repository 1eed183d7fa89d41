"""Releases of a toy host as folders and wheels, an index on loopback, and the command line."""

import hashlib
import io
import json
import re
import textwrap
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from patchkit import PatchSet
from patchkit._cli import main

NEVER_RUN = "raise SystemExit('the host was executed')\n"


def host_files(version, files):
    """``files`` maps paths inside the package ``toy`` to source, or to bytes."""
    return {
        f"toy-{version}.dist-info/METADATA": f"Name: toy\nVersion: {version}\n",
        "toy/__init__.py": "",
        **{f"toy/{path}": content for path, content in files.items()},
    }


def as_bytes(content):
    return content if isinstance(content, bytes) else textwrap.dedent(content).encode()


def write_files(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(as_bytes(content))
    return root


def wheel_bytes(files, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as wheel:
        for path, content in files.items():
            wheel.writestr(path, as_bytes(content))
    return buffer.getvalue()


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def verdicts(self):
        return [result["verdict"] for result in self.json["results"]]

    @property
    def findings(self):
        return [(f["kind"], f["message"]) for r in self.json["results"] for f in r["findings"]]


class Gate:
    """Runs patchkit's commands on a set ``decl:PATCHES`` whose replacements live in ``plug``."""

    def __init__(self, toy, folder, capsys):
        self.toy, self.folder, self._capsys = toy, folder, capsys
        self.lock_file = folder / "demo.lock"

    def release(self, version, *, init="", **modules):
        files = {f"{name.replace('__', '/')}.py": source for name, source in modules.items()}
        files.setdefault("__init__.py", init)
        return write_files(self.folder / version, host_files(version, files))

    def declare(self, *patches, **fields):
        module = self.toy.load("decl", "")
        module.PATCHES = PatchSet(name="demo", host="toy", patches=patches, **fields)

    def run(self, *arguments):
        self._capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Run(status, *self._capsys.readouterr())

    def command(self, name, *arguments):
        return self.run(name, "--set", "decl:PATCHES", "--against", *arguments)

    def check(self, *arguments):
        return self.command("check", *arguments, "--json")


class ToyIndex:
    """Serves wheels of ``toy``, and counts the bytes of them that it sends."""

    def __init__(self):
        self.wheels, self.yanked, self.digests = {}, set(), {}
        self.ranges, self.as_json, self.truncate, self.authorization = True, True, False, None
        self.sent = 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.index = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/simple"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, version, files=None, content=None):
        name = f"toy-{version}-py3-none-any.whl"
        self.wheels[name] = content or wheel_bytes(host_files(version, files))
        self.digests[name] = hashlib.sha256(self.wheels[name]).hexdigest()
        return name

    def page(self):
        if self.as_json:
            files = [
                {
                    "url": f"../../{name}",
                    "hashes": {"sha256": digest},
                    "yanked": name in self.yanked,
                }
                for name, digest in self.digests.items()
            ]
            return "application/vnd.pypi.simple.v1+json", json.dumps({"files": files})
        return "text/html", "".join(
            f'<a href="/{name}#sha256={digest}" {"data-yanked" * (name in self.yanked)}>x</a>'
            for name, digest in self.digests.items()
        )

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server.index
        if self.headers["Authorization"] != index.authorization:
            self.send_error(401)
        elif self.path == "/simple/toy/":
            kind, text = index.page()
            self._reply(200, text.encode(), {"Content-Type": kind})
        elif self.path[1:] in index.wheels:
            self._send_wheel(index, index.wheels[self.path[1:]])
        else:
            self.send_error(404)

    def _send_wheel(self, index, body):
        status, headers = 200, {}
        if index.ranges:
            start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
            status, headers = 206, {"Content-Range": f"bytes {start}-{end}/{len(body)}"}
            body = body[start : end + 1]
        index.sent += len(body)
        self._reply(status, body, headers, index.truncate)

    def _reply(self, status, body, headers, truncate=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if truncate else body)

    def log_message(self, *_):
        pass
