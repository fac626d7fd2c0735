"""Getting headers through pip's settings. Every index here is on loopback."""

import json
import os
import shutil
import ssl
import subprocess

import pytest
from support.project import ROOT
from support.releases.index_server import Index, wheel, wheel_name
from support.releases.invented_headers import append

from cudnn_cy._codegen import history, releases


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    """Also takes away the machine's own settings of pip."""
    for name in list(os.environ):
        if name.startswith("PIP_") or name.lower().endswith(("_proxy", "_ca_bundle")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_RETRIES", "0")
    monkeypatch.setenv("PIP_CACHE_DIR", str(tmp_path / "pip"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("CUDNN_CY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/headers"


@pytest.fixture
def serve(headers, monkeypatch):
    """Starts an index. pip is set up with the first."""
    servers = []

    def start(*versions, tls=None):
        servers.append(Index(headers, versions, tls))
        monkeypatch.setenv("PIP_INDEX_URL", servers[0].url)
        monkeypatch.delenv("PIP_NO_INDEX", raising=False)
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def fetch(generate, tmp_path):
    """Generates from a version, which must give the exit status `expected`; gives what was printed."""

    def run(version, expected=0):
        status, printed = generate("--cudnn", version, "--out", tmp_path / "out")
        assert status == expected, printed
        return printed

    return run


def test_only_the_headers_are_kept_and_fetched_only_once(serve, generate, cache):
    server = serve("9.29.0.40")
    arguments = "--cudnn", "9.29.0.40", "--out", ROOT / "generated", "--check"
    assert generate(*arguments)[0] == 0
    assert [path.name for path in cache.iterdir()] == ["9.29.0.40"]
    assert {path.suffix for path in (cache / "9.29.0.40").iterdir()} == {".h"}
    server.requests.clear()
    assert generate(*arguments)[0] == 0
    assert not server.requests


def test_a_rebuild_is_taken_over_the_wheel_that_was_yanked(serve, headers):
    server = serve("9.30.0.1")
    server.yanked = {wheel_name("9.30.0.1")}
    append(headers / "cudnn.h", "#define CUDNN_REBUILT 1")
    server.wheels[wheel_name("9.30.0.1", build="1")] = wheel(headers, "9.30.0.1")
    assert "CUDNN_REBUILT" in (releases.headers_of("9.30.0.1") / "cudnn.h").read_text()


def test_a_wheel_that_differs_from_the_indexs_hash_is_refused(serve, fetch, cache):
    serve("9.30.0.1").hashes[wheel_name("9.30.0.1")] = "0" * 64
    assert "DO NOT MATCH THE HASHES" in fetch("9.30", 2)
    assert not list(cache.iterdir())


def test_a_busy_index_is_retried_as_often_as_pip_is_told(serve, fetch, cache, monkeypatch):
    server = serve("9.30.0.1")
    server.busy = 2
    assert "429" in fetch("9.30.0.1", 2)
    assert (server.busy, list(cache.iterdir())) == (1, [])
    monkeypatch.setenv("PIP_RETRIES", "1")
    assert "cuDNN 9.30.0" in fetch("9.30.0.1")


@pytest.mark.parametrize(
    ("name", "value"), [("PIP_NO_BINARY", ":all:"), ("PIP_NO_BINARY", "nvidia-cudnn-cu12"), ("PIP_QUIET", "3")]
)
def test_a_setting_that_is_meant_for_installing_does_not_hide_the_wheels(name, value, serve, fetch, monkeypatch):
    serve("9.30.0.1")
    monkeypatch.setenv(name, value)
    assert "cuDNN 9.30.0" in fetch("9.30")


def test_a_setting_that_pip_refuses_is_named(fetch, monkeypatch):
    monkeypatch.setenv("PIP_RETRIES", "many")
    assert "'many'" in fetch("9.30", 2)


def test_a_short_version_is_the_newest_that_was_not_withdrawn(serve):
    serve("9.1.0.70", "9.1.2.3", "9.1.10.1", "9.1.11.1", "9.19.0.56").yanked = {wheel_name("9.1.11.1")}
    assert releases.headers_of("9.1").name == "9.1.10.1"
    assert releases.headers_of("9.1.11.1").name == "9.1.11.1"


def test_an_unknown_version_lists_the_near_ones(serve, fetch):
    serve(*(f"9.{minor}.0.1" for minor in (1, 2, 8, 9, 11, 12)))
    assert "9.10; the nearest are 9.2.0.1, 9.8.0.1, 9.9.0.1, 9.11.0.1, 9.12.0.1\n" in fetch("9.10", 2)
    assert "from versions: 9.1.0.1, 9.2.0.1" in fetch("9.10.0.1", 2)


@pytest.mark.parametrize(
    ("version", "message"),
    [("8.9", "only cuDNN 9 can be bound"), ("latest", "is not a version"), ("", "is not a version")],
)
def test_a_hopeless_version_asks_no_index(version, message, serve, fetch):
    server = serve()
    assert message in fetch(version, 2)
    assert not server.requests


def test_a_configuration_file(serve, fetch, monkeypatch, tmp_path):
    server = serve()
    settings = f"index-url = {server.url}\nextra-index-url = {serve('9.30.0.1').url}\nfind-links = {tmp_path}\n"
    (tmp_path / "pip.conf").write_text(f"[global]\n{settings}no-index = false\nproxy =\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert "cuDNN 9.30.0" in fetch("9.30")
    assert server.requests


def test_find_links_without_an_index(fetch, headers, monkeypatch, tmp_path):
    (tmp_path / wheel_name("9.30.0.1")).write_bytes(wheel(headers, "9.30.0.1"))
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert "cuDNN 9.30.0" in fetch("9.30")


def test_credentials_are_sent_and_never_shown(serve, fetch, monkeypatch):
    server = serve("9.30.0.1")
    server.login = "ada:open@sesame"
    monkeypatch.setenv("PIP_INDEX_URL", server.url.replace("//", "//ada:mistaken@"))
    refused = fetch("9.30", 2)
    assert "401" in refused
    assert "mistaken" not in refused
    monkeypatch.setenv("PIP_INDEX_URL", server.url.replace("//", "//ada:open%40sesame@"))
    assert "sesame" not in fetch("9.30")


def test_credentials_in_netrc(serve, fetch, tmp_path):
    serve("9.30.0.1").login = "ada:sesame"
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login ada password sesame\n")
    assert "cuDNN 9.30.0" in fetch("9.30")


@pytest.mark.parametrize("variable", ["PIP_PROXY", "http_proxy"])
def test_a_proxy(variable, serve, fetch, monkeypatch):
    origin, proxy = serve(), serve("9.30.0.1")
    monkeypatch.setenv(variable, proxy.origin)
    assert "cuDNN 9.30.0" in fetch("9.30")
    assert all(request.startswith(origin.origin) for request in proxy.requests)
    assert not origin.requests


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_private_certificate(serve, fetch, monkeypatch, tmp_path):
    request = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:localhost -keyout key -out cert"
    )
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    serve("9.30.0.1", tls=tls)
    assert "certificate" in fetch("9.30", 2)
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "cert"))
    assert "cuDNN 9.30.0" in fetch("9.30")


def test_the_cache_serves_when_the_index_does_not(serve, fetch):
    server = serve("9.30.0.1", "9.31.0.1")
    fetch("9.30")
    server.is_down = True
    assert "using 9.30.0.1 from the cache" in fetch("9.30")
    assert "403" in fetch("9.31", 2)


@pytest.mark.parametrize("damage", [lambda data: data[:10_000], lambda data: data[:900] + bytes(50) + data[950:]])
def test_a_damaged_wheel_is_named_and_not_kept(damage, serve, fetch, cache):
    server, name = serve("9.30.0.1"), wheel_name("9.30.0.1")
    server.wheels[name] = damage(server.wheels[name])
    assert "9.30.0.1" in fetch("9.30", 2).partition("error: ")[2]
    assert not list(cache.iterdir())


def test_the_default_cache_and_none(serve, fetch, monkeypatch, tmp_path):
    serve("9.30.0.1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("CUDNN_CY_CACHE_DIR", "off")
    fetch("9.30")
    assert not list(tmp_path.rglob("9.30.0.1"))
    monkeypatch.delenv("CUDNN_CY_CACHE_DIR")
    fetch("9.30")
    assert (tmp_path / "xdg/cudnn-cy/headers/9.30.0.1/cudnn.h").is_file()


def test_the_history_is_derived_from_the_releases(serve, command, headers, tmp_path):
    server = serve("9.0.0.1")
    append(headers / "cudnn.h", "cudnnStatus_t cudnnInvented(void);")
    server.wheels |= {wheel_name(version): wheel(headers, version) for version in ("9.30.1.1", "9.100.0.1")}
    assert command("history", "--out", tmp_path / "new.toml")[0] == 0
    record = history.load(tmp_path / "new.toml")
    assert record == history.History("9.100.0.1", history.load().introduced | {"cudnnInvented": "9.30.1"})
    assert not [request for request in server.requests if "9.0.0.1" in request]

    assert command("history", "--all", "--out", tmp_path / "new.toml")[0] == 0
    record = history.load(tmp_path / "new.toml")
    assert record.newer_than_first(record.introduced) == {"cudnnInvented": "9.30.1"}


def test_a_release_that_cannot_be_read_leaves_the_history_as_it_was(serve, command, tmp_path):
    serve("9.30.0.1", "9.31.0.1").wheels[wheel_name("9.31.0.1")] = b"not a wheel"
    (tmp_path / "history.toml").write_text("as it was")
    assert command("history", "--out", tmp_path / "history.toml")[0] == 2
    assert (tmp_path / "history.toml").read_text() == "as it was"


def test_diff_takes_versions(serve, command, headers):
    serve("8.9.7.29")
    status, output, _ = command("diff", "8.9", headers, "--json")
    assert (status, json.loads(output)) == (0, {"old": "8.9.7", "new": "9.29.0", "breaking": 0, "changes": []})


def test_every_release_is_tried_even_after_a_failure(serve, command, tmp_path):
    serve("8.9.7.29", "9.2.0.1", "9.10.0.1").wheels[wheel_name("9.2.0.1")] = b"not a wheel"
    assert command("releases")[:2] == (0, "9.2.0.1\n9.10.0.1\n")
    status, output, _ = command("releases", "--out", tmp_path / "all")
    assert status == 1
    assert "1 of 2 releases generated" in output
    assert [path.name for path in (tmp_path / "all").iterdir()] == ["9.10.0.1"]


def test_the_generator_knows_no_address():
    assert not [path for path in (ROOT / "generator").glob("*.py") if "://" in path.read_text()]
