"""How clients reach the server: over TLS, and from the pages of other origins."""

import re
import ssl
from dataclasses import dataclass

from forerun.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Tls:
    """The files are read now too, so that a wrong one is found before the model loads."""

    certfile: str | None = None
    keyfile: str | None = None
    ca_certs: str | None = None
    cert_reqs: int = ssl.CERT_NONE

    def __post_init__(self) -> None:
        if bool(self.ca_certs) != bool(self.cert_reqs):
            raise InputError("To check clients' certificates, give both --ssl-ca-certs and --ssl-cert-reqs 2.")
        if self.certfile is None:
            if self.keyfile is not None or self.ca_certs:
                raise InputError("TLS needs the server's certificate. Add --ssl-certfile.")
            return
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certfile, self.keyfile, password="")
            if self.ca_certs:
                context.load_verify_locations(self.ca_certs)
        except OSError as error:
            files = ", ".join(filter(None, (self.certfile, self.keyfile, self.ca_certs)))
            raise InputError(
                f"TLS cannot start with {files}: {error.strerror}. "
                "Give certificates and their matching key as PEM files, with no passphrase."
            ) from None


@dataclass(frozen=True, kw_only=True)
class Cors:
    """The arguments of Starlette's `CORSMiddleware`. With no origin, no page of another may read an answer."""

    allow_origins: tuple[str, ...] = ()
    allow_methods: tuple[str, ...] = ("*",)
    allow_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False

    def __post_init__(self) -> None:
        for origin in self.allow_origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise InputError(
                    f'--allowed-origins takes "*" or origins such as "https://example.com", not {origin!r}.'
                )
        if not self.allow_origins and (self.allow_credentials or {*self.allow_methods, *self.allow_headers} != {"*"}):
            raise InputError("The other flags of CORS have no effect without --allowed-origins. Add it.")
