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
    # Not at the top: importing unearth changes a class of httpx2, which vLLM's clients use.
    from patchkit._static.sources import index
    from patchkit._static.sources.client import Client
    from patchkit._static.sources.configuration import read_settings

    settings = read_settings().with_default(index.default_index())
    with Client(settings) as client:
        for page in settings.pages(project):
            for link in index.links_at(page, client, print):
                if not fnmatch(index.filename(link), filename):
                    continue
                if link.is_file:
                    return link.file_path.read_bytes()
                response = client.ask(link.url, {"Accept-Encoding": "identity"}, stream=True)
                data = response.raw.read()
                digest = [hashlib.sha256(data).hexdigest()]
                assert (link.hash_option or {}).get("sha256", digest) == digest, "it is damaged"
                return data
    raise LookupError(f"no configured index has {filename}")
