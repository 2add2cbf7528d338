"""Proxies, browsers, TLS, and a crowd of clients."""

import json
import shutil
import ssl
import subprocess
from contextlib import ExitStack, closing
from importlib import metadata

import httpx2
import pytest

from forerun.cli import main
from forerun.cli.options import KEY_VARIABLES
from forerun.server import limits
from forerun.server.access import Cors, Tls
from forerun.server.port import allow_connections
from tests.server.process import PATIENCE, wait_until
from tests.server.scripted import scripted_server

ORIGIN = "https://app.example"


def request(server, method, path, **headers):
    return httpx2.request(
        method, f"http://127.0.0.1:{server.port}{path}", headers=headers, trust_env=False, timeout=PATIENCE
    )


def preflight(server, origin):
    asked = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    return request(server, "OPTIONS", "/v1/completions", **asked).headers.get("access-control-allow-origin")


def test_a_root_path_and_an_allowed_origin_leave_the_key_in_force(tiny_target):
    settings = {"root_path": "/llm", "cors": Cors(allow_origins=(ORIGIN,)), "api_keys": ("none",)}
    with scripted_server(tiny_target, **settings) as server:
        for prefix in "", "/llm":
            assert server.call(f"{prefix}/version") == (200, {"version": metadata.version("forerun")})
            assert request(server, "GET", f"{prefix}/health").status_code == 200
            refusal = request(server, "GET", f"{prefix}/v1/models", Origin=ORIGIN)
            assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, ORIGIN)
        assert server.call("/openapi.json")[1]["servers"] == [{"url": "/llm"}]
        assert (preflight(server, ORIGIN), preflight(server, "https://other.example")) == (ORIGIN, None)


def test_by_default_no_origin_is_allowed_and_a_thousand_requests_may_wait(tiny_target):
    allow_connections(2000)  # both ends are in this process
    with scripted_server(tiny_target) as server, ExitStack() as stack:
        assert preflight(server, ORIGIN) is None
        server.worker.hold()
        body = {"prompt": "a", "max_tokens": 1}
        sent = [stack.enter_context(closing(server.send("/v1/completions", body))) for _ in range(1000)]
        wait_until(lambda: (stats := server.engine.stats()).running + stats.waiting == 1000)
        server.worker.release()
        assert {json.load(each.getresponse())["choices"][0]["text"] for each in sent} == {"x"}


def statuses(server, header, values):
    return {request(server, "GET", "/v1/models", **{header: value}).status_code for value in values}


def test_without_a_key_a_foreign_host_or_origin_is_refused(scripted):
    port = scripted.port
    assert statuses(scripted, "Host", [f"localhost:{port}", "LOCALHOST.", f"[::1]:{port}", "127.0.0.2"]) == {200}
    assert statuses(scripted, "Origin", [f"http://127.0.0.1:{port}", "http://localhost:3000"]) == {200}
    foreign = [f"app.example:{port}", "localhost.app.example", "127.0.0.1.app.example", "notlocalhost", "[::1"]
    assert statuses(scripted, "Host", foreign) == {403}
    assert statuses(scripted, "Origin", [ORIGIN, "null", "http://localhost.app.example"]) == {403}
    for path in "/v1/completions", "/v1/messages":
        status, answer = scripted.call(path, {"prompt": "a"}, Origin=ORIGIN)
        assert (status, answer["error"]["type"]) == (403, "permission_error")
        assert "--allowed-origins" in answer["error"]["message"]
    assert not scripted.worker.admitted


def test_flags_name_the_other_hosts_and_origins(tiny_target):
    with scripted_server(tiny_target, allowed_hosts=("LLM.example",), cors=Cors(allow_origins=(ORIGIN,))) as server:
        assert statuses(server, "Host", ["llm.example", "llm.example:443"]) == {200}
        assert statuses(server, "Origin", [ORIGIN]) == {200}
        assert statuses(server, "Host", ["app.example"]) == statuses(server, "Origin", ["https://a.example"]) == {403}


@pytest.mark.parametrize("settings", [{"api_keys": ("none",)}, {"on_loopback": False}, {"allowed_hosts": ("*",)}])
def test_any_host_is_served_with_a_key_on_the_network_or_with_a_star(tiny_target, settings):
    with scripted_server(tiny_target, **settings) as server:
        assert server.call("/v1/models", Host="llm.example")[0] == 200


@pytest.mark.parametrize("variable", ["FORERUN_API_KEY", "VLLM_API_KEY"])
@pytest.mark.parametrize("key", ["", " "])
def test_an_empty_key_variable_is_refused(variable, key, monkeypatch, capsys):
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, key)
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "./missing", "--port", "0"])
    assert "empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "body", "filler"),
    [
        ("/v1/completions", {"prompt": "a"}, b": keep-alive\n"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, b": keep-alive\n"),
        ("/v1/responses", {"input": "a"}, b"event: response.in_progress\n"),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 9}, b"event: ping\n"),
    ],
)
def test_a_stream_is_never_silent_while_its_prompt_is_read(scripted, monkeypatch, path, body, filler):
    assert limits.MAX_SILENT_SECONDS < 5
    monkeypatch.setattr(limits, "MAX_SILENT_SECONDS", 0.01)
    scripted.worker.text = "Z"
    scripted.worker.hold()
    with closing(scripted.send(path, body | {"model": "tiny", "stream": True})) as connection:
        response, fillers = connection.getresponse(), 0
        while fillers < 3:
            line = response.readline()
            assert line and b'"Z"' not in line
            fillers += line == filler
        scripted.worker.release()
        assert b'"Z"' in response.read()


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes its certificate with openssl")
def test_tls_serves_and_can_demand_a_clients_certificate(tiny_target, tmp_path):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = Tls(certfile=certificate, keyfile=key, ca_certs=certificate, cert_reqs=2)
    anonymous, known = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    known.load_cert_chain(certificate, key)
    with scripted_server(tiny_target, tls=tls) as server:
        url = f"https://127.0.0.1:{server.port}/health"
        assert httpx2.get(url, verify=known, trust_env=False, timeout=PATIENCE).status_code == 200
        with pytest.raises(httpx2.TransportError):
            httpx2.get(url, verify=anonymous, trust_env=False, timeout=PATIENCE)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ssl-certfile missing.pem", "missing.pem: No such file"),
        ("--ssl-keyfile key.pem", "Add --ssl-certfile"),
        ("--ssl-certfile a --ssl-ca-certs b", "--ssl-cert-reqs 2"),
        ("--allowed-origins *", "JSON list"),
        ('--allowed-origins ["https://app.example/"]', "origins such as"),
        ("--allow-credentials", "without --allowed-origins"),
        ('--allowed-hosts ["llm.example:80"]', "with no port"),
        ("--root-path llm", "such as /llm"),
        ("--speculative-config.method ngram --spec-method draft_model", "an earlier flag"),
        ('--speculative-config={"lookup":true} -sc.lookup=false', "both set lookup"),
        ("--max-model-len 1.5K", "whole number"),
    ],
)
def test_a_bad_flag_is_named_before_the_model_is_looked_for(flags, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "./missing", "--port", "0", *flags.split()])
    assert cause in capsys.readouterr().err
