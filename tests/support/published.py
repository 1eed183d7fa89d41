"""Other people's code from the package index, kept in the user's cache."""

import hashlib
import io
import tarfile
import tempfile
import zipfile
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from patchkit._static.files.storage import cache_folder, written_atomically
from patchkit._static.sources.client import Client
from patchkit._static.sources.configuration import read_settings
from patchkit._static.sources.index import links_at, local_path


def wheel(project, version):
    """A folder with a pure wheel's contents, for ``PYTHONPATH``."""
    folder = cache_folder() / "published" / f"{project}-{version}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        data = download(project, f"{project}-{version}-py3-none-any.whl")
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            zipfile.ZipFile(io.BytesIO(data)).extractall(f"{draft}/contents")
            with suppress(OSError):  # another run was faster
                Path(draft, "contents").rename(folder)
    return folder


def source(project, version, path):
    """The text of one file of an sdist."""
    kept = cache_folder() / "published" / f"{project}-{version}-sdist" / path
    if not kept.exists():
        data = download(project, f"{project}-{version}.tar.gz")
        with tarfile.open(fileobj=io.BytesIO(data)) as sdist, written_atomically(kept) as file:
            file.write(sdist.extractfile(f"{project}-{version}/{path}").read())
    return kept.read_text()


def download(project, filename):
    """The first file whose name matches this glob."""
    settings = read_settings()
    client = Client(settings.certificate)
    for page in [*(f"{index}/{project}/" for index in settings.indexes), *settings.find_links]:
        for link in links_at(page, client):
            if not fnmatch(link.filename, filename):
                continue
            if path := local_path(link.url):
                return path.read_bytes()
            with client.get(link.url) as response:
                data = response.read()
            assert link.sha256 in (None, hashlib.sha256(data).hexdigest()), f"{filename} is damaged"
            return data
    raise LookupError(f"no configured index has {filename}")
