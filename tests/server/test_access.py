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
