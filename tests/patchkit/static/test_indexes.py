"""Wherever ``pip download`` gets a wheel, ``check`` does, and where it refuses, so does ``check``.

A case sets up servers and returns the variables that lead to them. It runs once for pip and once
for patchkit. Every password here is "secret", and no message may show it.
"""

import json
import os
import time
from itertools import count
from pathlib import Path

import pytest

from patchkit import Replace
from support.index_servers import PAGE, WHEEL, Network, Pip, basic, toy_wheel
from support.toy_host import patch

pytestmark = pytest.mark.slow

CASES, WARNINGS, REFUSALS = {}, {}, {}
JSON = "application/vnd.pypi.simple.v1+json"


def case(name=None, *, warns=None, refused=None):
    def register(set_up):
        key = name or set_up.__name__
        CASES[key], WARNINGS[key], REFUSALS[key] = set_up, warns, refused
        return set_up

    return register


def index_case(name, answer, **outcome):
    case(name, **outcome)(lambda net: {"PIP_INDEX_URL": net.server(answer).index})


def at(route, trouble, times=99):
    """A healthy index, but for the first requests of one path."""
    return lambda r: trouble(r) if r.route == route and r.count <= times else r.serve()


def locked(answer=lambda r: r.serve(), credentials="me:secret"):
    return lambda r: answer(r) if r.headers["Authorization"] == basic(credentials) else r.reply(401)


def listing(text, kind="text/html"):
    return at(PAGE, lambda r: r.page(text, kind))


def json_listing(**fields):
    file = {"url": WHEEL, "filename": Path(WHEEL).name, "hashes": {}, **fields}
    return listing(json.dumps({"meta": {"api-version": "1.0"}, "files": [file]}), JSON)


def by_range(trouble):
    return lambda r: trouble(r) if r.headers["Range"] else r.serve()


for what, route in {"page": PAGE, "wheel": WHEEL}.items():
    index_case(f"{what}_500_once", at(route, lambda r: r.reply(500), 1))
    index_case(f"{what}_500_always", at(route, lambda r: r.reply(500)), refused="answered 500")
    index_case(f"{what}_dropped_once", at(route, lambda r: None, 1))
index_case("page_dropped_always", at(PAGE, lambda r: None), refused="closed connection")
index_case("wheel_missing", at(WHEEL, lambda r: r.reply(404)), refused="answered 404")
index_case("wheel_cut_twice", at(WHEEL, lambda r: r.serve(cut=True), 2))
index_case(
    "whole_wheel_cut_once", lambda r: r.serve(ranges=False, cut=r.route == WHEEL and r.count == 1)
)
index_case("ranges_only_at_first", lambda r: r.serve(ranges=r.count == 1))
index_case("ranges_refused", by_range(lambda r: r.reply(416)))
index_case(
    "ranges_of_unknown_size",
    by_range(lambda r: r.reply(206, b"P", {"Content-Range": "bytes 0-0/*"})),
)
index_case("view_of_a_feed", listing(f'<a href="/feed@Local{WHEEL}">toy</a>'))
index_case("yanked", listing(f'<a href="{WHEEL}" data-yanked="eats data">toy</a>'), warns="yanked")
index_case("yanked_in_json", json_listing(yanked=True), warns="yanked")
index_case("json", json_listing(yanked=False))


@case(refused="its md5 digest is not")
def wrong_digest(net):
    def answer(r):
        return (
            r.page(f'<a href="{WHEEL}#md5={"0" * 32}">toy</a>')
            if r.route == PAGE
            else r.serve(ranges=False)
        )

    return {"PIP_INDEX_URL": net.server(answer).index}


@case()
def retry_after(net):
    def answer(r):
        first = r.server.__dict__.setdefault("first", time.monotonic())
        return (
            r.reply(429, headers={"Retry-After": 1}) if time.monotonic() < first + 1 else r.serve()
        )

    return {"PIP_INDEX_URL": net.server(answer).index}


@case()
def stalled_once(net):
    def answer(r):
        r.connection.recv(1)  # until the client gives up

    return {
        "PIP_INDEX_URL": net.server(at(PAGE, answer, 1)).index,
        "PIP_DEFAULT_TIMEOUT": "0.5",
        "PIP_RETRIES": "5",
    }


@case()
def base_href(net):
    page = f'<base href="{net.server().origin}/files/"><a href="{Path(WHEEL).name}">toy</a>'
    return {"PIP_INDEX_URL": net.server(listing(page)).index}


@case(warns="403")
def extra_index_403(net):
    extra = net.server(lambda r: r.reply(403))
    return {
        "PIP_INDEX_URL": net.server().index,
        "PIP_EXTRA_INDEX_URL": extra.index_for("me:secret"),
    }


@case(warns="refused")
def extra_index_down(net):
    extra = f"http://me:secret@{net.closed_host()}/simple"
    return {"PIP_INDEX_URL": net.server().index, "PIP_EXTRA_INDEX_URL": extra}


@case()
def credentials_over_a_redirect(net):
    def answer(r):
        return r.serve() if r.route.startswith("/moved/") else r.redirect(f"/moved{r.route}")

    return {"PIP_INDEX_URL": net.server(locked(answer)).index_for("me:secret")}


@case()
def credentials_stay_behind_on_a_redirect_elsewhere(net):
    other = net.server(lambda r: r.reply(400) if r.headers["Authorization"] else r.serve())
    server = net.server(locked(at(WHEEL, lambda r: r.redirect(other.origin + WHEEL))))
    return {"PIP_INDEX_URL": server.index_for("me:secret")}


@case(refused="answered 401")
def credentials_stay_behind_though_asked_for_elsewhere(net):
    other = net.server(locked())
    server = net.server(locked(at(WHEEL, lambda r: r.redirect(other.origin + WHEEL))))
    return {"PIP_INDEX_URL": server.index_for("me:secret")}


@case(refused="answered 401")
def credentials_stay_behind_on_a_link_elsewhere(net):
    page = listing(f'<a href="{net.server(locked()).origin}{WHEEL}">toy</a>')
    return {"PIP_INDEX_URL": net.server(locked(page)).index_for("me:secret")}


@case(refused="answered 401")
def wrong_credentials(net):
    return {"PIP_INDEX_URL": net.server(locked()).index_for("you:secret")}


@case()
def escaped_credentials(net):
    server = net.server(locked(credentials="a@b:/secret"))
    return {"PIP_INDEX_URL": server.index_for("a%40b:%2Fsecret")}


@case()
def token_alone(net):
    return {"PIP_INDEX_URL": net.server(locked(credentials="secret:")).index_for("secret")}


@case()
def netrc(net):
    file = net.file("netrc", "machine 127.0.0.1 login me password secret")
    return {"PIP_INDEX_URL": net.server(locked()).index_for("me"), "NETRC": file}


@case(refused="certificate verify failed")
def unknown_authority(net):
    return {"PIP_INDEX_URL": net.server(tls=True).index_for("me:secret")}


@case(refused="mismatch")
def certificate_of_another_name(net):
    return {"PIP_INDEX_URL": net.server(tls=True, name="toy.test").index, "PIP_CERT": net.bundle}


@case(refused="gone.pem")
def missing_certificate(net):
    return {"PIP_INDEX_URL": net.server(tls=True).index, "PIP_CERT": str(net.folder / "gone.pem")}


for variable in ("PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
    case(variable)(
        lambda net, name=variable: {"PIP_INDEX_URL": net.server(tls=True).index, name: net.bundle}
    )


@case()
def client_certificate(net):
    own = net.authority.issue_cert("toy.test").private_key_and_cert_chain_pem.bytes()
    index = net.server(tls=True, ask_client=True).index
    return {
        "PIP_INDEX_URL": index,
        "PIP_CERT": net.bundle,
        "PIP_CLIENT_CERT": net.file("own.pem", own),
    }


@case()
def trusted_host(net):
    index = net.server(locked(), tls=True, name="toy.test").index_for("me:secret")
    return {"PIP_INDEX_URL": index, "PIP_TRUSTED_HOST": "127.0.0.1"}


@case(refused="certificate verify failed")
def trust_ends_at_the_trusted_port(net):
    other = net.server(tls=True)
    server = net.server(at(WHEEL, lambda r: r.redirect(other.origin + WHEEL)), tls=True)
    return {"PIP_INDEX_URL": server.index, "PIP_TRUSTED_HOST": server.host}


@case()
def http_proxy(net):
    proxy = f"http://me:secret@{net.proxy('me:secret').host}"
    return {"PIP_INDEX_URL": f"http://{net.closed_host()}/simple", "http_proxy": proxy}


@case()
def pips_proxy_over_the_variables(net):
    return {
        "PIP_INDEX_URL": f"https://{net.closed_host()}/simple",
        "PIP_PROXY": net.proxy().host,
        "https_proxy": f"http://{net.closed_host()}",
        "SSL_CERT_FILE": net.bundle,
    }


@case()
def trusted_host_behind_a_proxy(net):
    host = net.closed_host()
    return {
        "PIP_INDEX_URL": f"https://{host}/simple",
        "PIP_TRUSTED_HOST": host,
        "https_proxy": net.proxy().origin,
    }


@case(refused="407")
def wrong_credentials_for_the_proxy(net):
    proxy = f"http://you:secret@{net.proxy('me:secret').host}"
    return {"PIP_INDEX_URL": f"https://{net.closed_host()}/simple", "PIP_PROXY": proxy}


@case(refused="at the proxy")
def proxy_down(net):
    return {
        "PIP_INDEX_URL": net.server().index,
        "PIP_PROXY": f"http://me:secret@{net.closed_host()}",
    }


for variable, value in {"no_proxy": "127.0.0.1", "PIP_NO_PROXY_ENV": "1"}.items():
    case(variable)(
        lambda net, bypass=((variable, value),): dict(
            bypass, PIP_INDEX_URL=net.server().index, http_proxy=f"http://{net.closed_host()}"
        )
    )


@case()
def pips_file_hides_the_users(net):
    server = net.server(tls=True)
    net.file("pip/pip.conf", "[global]\nno-index = yes")
    text = f"[global]\ntrusted_host =\n  {server.host}\n[download]\nindex-url = {server.index}"
    return {"PIP_CONFIG_FILE": net.file("chosen.conf", text), "XDG_CONFIG_HOME": str(net.folder)}


@case()
def find_links_to_a_page(net):
    page = net.server(locked()).index_for("me:secret") + "/toy/"
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": page}


@case()
def find_links_to_a_wheel(net):
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": net.server().origin + WHEEL}


@case()
def find_links_to_a_folder_of_pages(net):
    net.file("links/any.html", f'<a href="{net.server().origin}{WHEEL}">toy</a>')
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(net.folder / "links")}


@case()
def index_on_the_disk(net):
    net.file(f"a b{WHEEL}", toy_wheel("1.0"))
    net.file(f"a b{PAGE}index.html", f'<a href="../..{WHEEL}">toy</a>')
    return {"PIP_INDEX_URL": (net.folder / "a b/simple").as_uri()}


@pytest.fixture(scope="module")
def pip():
    forking = Pip()
    with forking.process:
        yield forking


@pytest.fixture
def under(gate, monkeypatch, tmp_path):
    """Calls a function while a case's servers run and its variables are set."""
    gate.declare(patch("p", "toy.mod:X", Replace(2)))
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")) or name == "PIP_NO_INDEX":
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_RETRIES", "1")  # the only retry that comes without a pause
    # This machine's own files would add indexes to a case's PIP_CONFIG_FILE.
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path))
    folders = (tmp_path / f"network-{number}" for number in count())

    def call(set_up, function, *arguments):
        with Network(next(folders)) as net, monkeypatch.context() as variables:
            for name, value in set_up(net).items():
                variables.setenv(name, value)
            return function(*arguments)

    return call


def versions(run):
    assert run.status == 0, run.err
    return [result["version"] for result in run.json["results"]]


@pytest.mark.parametrize("name", CASES)
def test_the_outcome_is_pips(gate, pip, under, tmp_path, name):
    saved, said = under(CASES[name], pip.download, "toy==1.0", tmp_path / "saved")
    run = under(CASES[name], gate.check, "toy==1.0")
    assert "secret" not in run.out + run.err
    if cause := REFUSALS[name]:
        assert (saved, run.status) == (None, 2), said
        assert cause in run.err
        return
    assert versions(run) == [saved], said
    warnings = [line for line in run.err.splitlines() if line.startswith("warning:")]
    assert [WARNINGS[name] in line for line in warnings] == [True] * bool(WARNINGS[name])
    assert ("yanked" in "".join(warnings)) == ("is a yanked version" in said)


@pytest.mark.parametrize("order", [1, -1])
def test_a_range_passes_an_index_that_answers_403(gate, pip, under, tmp_path, order):
    def set_up(net):
        indexes = [net.server().index, net.server(lambda r: r.reply(403)).index][::order]
        return dict(zip(("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"), indexes, strict=True))

    saved, _ = under(set_up, pip.download, "toy>=1", tmp_path / "saved")
    assert versions(under(set_up, gate.check, "toy>=1")) == [saved]


def test_unlike_pip_a_range_does_not_pass_an_index_that_is_down(gate, under):
    run = under(extra_index_down, gate.check, "toy>=1")
    assert run.status == 2
    assert "a range needs every index to answer" in run.err


def test_the_reason_for_a_yank_is_shown(gate, under):
    run = under(CASES["yanked"], gate.check, "toy==1.0")
    assert "warning: toy 1.0 was yanked from its index: 'eats data'" in run.err


@pytest.mark.parametrize(
    "answer",
    [
        at(PAGE, lambda r: r.reply(502), 1),
        at(PAGE, lambda r: r.reply(504), 1),
        at(PAGE, lambda r: r.reply(429), 1),
        listing(f'<a href="{WHEEL}">toy</a>', "application/octet-stream"),
        listing(json.dumps({"files": [{"url": WHEEL}]}), "application/json"),
    ],
)
def test_what_pip_does_not_promise_works_too(gate, under, answer):
    run = under(lambda net: {"PIP_INDEX_URL": net.server(answer).index}, gate.check, "toy==1.0")
    assert versions(run) == ["1.0"]


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("PIP_INDEX_URL", "http://me:se/secret@127.0.0.1/simple", "neither a valid web address"),
        ("PIP_INDEX_URL", "http://me:secret@127.0.0.1:port/simple", "neither a valid web address"),
        ("PIP_INDEX_URL", "http://me:secret@[::1/simple", "Invalid IPv6"),
        ("PIP_INDEX_URL", "ftp://me:secret@127.0.0.1/simple", "neither a valid web address"),
        ("PIP_PROXY", "me:secret@127.0.0.1:port", "the address of a proxy"),
        ("PIP_RETRIES", "many", "retries must be a number"),
        ("PIP_TIMEOUT", "-1", "timeout must be a number"),
        ("PIP_TRUSTED_HOST", "127.0.0.1:port", "trusted-host must be"),
        ("PIP_CONFIG_FILE", "{file}", "cannot read pip's configuration"),
    ],
)
def test_a_bad_setting_is_named_without_its_password(gate, under, variable, value, cause):
    def set_up(net):
        file = net.file("pip.conf", "index-url = http://me:secret@127.0.0.1/simple")
        return {"PIP_INDEX_URL": net.server().index, variable: value.format(file=file)}

    run = under(set_up, gate.check, "toy==1.0")
    assert run.status == 2
    assert cause in run.err
    assert "secret" not in run.err


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (listing("[]", JSON), "is no index page"),
        (listing("<html>", JSON), "is no index page"),
        (json_listing(url=1), "is no index page"),
        (at(PAGE, lambda r: r.redirect(PAGE)), "redirects"),
        (at(PAGE, lambda r: r.redirect(Path(__file__).as_uri())), "of a redirect is not valid"),
    ],
)
def test_a_bad_answer_is_named(gate, under, answer, cause):
    run = under(lambda net: {"PIP_INDEX_URL": net.server(answer).index}, gate.check, "toy==1.0")
    assert run.status == 2
    assert cause in run.err
