"""Certificates. To tell a download from an upload the broker has to end TLS itself, so a rehearsal trusts it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from oomless.protocol import stubs

if TYPE_CHECKING:
    import ssl

_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE", "PIP_CERT"),
    *("HTTPLIB2_CA_CERTS", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", "NODE_EXTRA_CA_CERTS"),
)
_CERTIFICATE = b"-----BEGIN CERTIFICATE-----"


class Trust:
    """`ssl` and `cryptography` are slow to import, so a check does not wait for them before it starts the script."""

    def __init__(self, cache: Path, environment: Mapping[str, str]) -> None:
        self._users_files = [environment[name] for name in _VARIABLES if environment.get(name)]
        self._authority = _authority(cache / f"authority-{os.geteuid()}.pem")
        self._as_servers: dict[str, ssl.SSLContext] = {}
        self._as_client: ssl.SSLContext | None = None

    def variables(self, scratch: Path, meets_real_servers: bool) -> dict[str, str]:
        """Return what makes the usual clients trust the broker."""
        certificate = self._authority[self._authority.index(_CERTIFICATE) :]
        (scratch / stubs.AUTHORITY).write_bytes(certificate)
        roots = [root.read_bytes() for root in self._roots() if root.is_file()] if meets_real_servers else []
        bundle, wgetrc = scratch / "certificates.pem", scratch / "wgetrc"
        bundle.write_bytes(b"\n".join([certificate, *roots]))
        wgetrc.write_text(f"ca_certificate = {bundle}\n")
        return {**dict.fromkeys(_VARIABLES, str(bundle)), "SYSTEM_WGETRC": str(wgetrc)}

    def warm_up(self) -> None:
        with suppress(OSError, ValueError):  # a connection meets that again
            self.as_server("localhost")
            self.as_client()

    def as_server(self, host: str) -> "ssl.SSLContext":
        from oomless.host.run.broker import certificates

        if host not in self._as_servers:
            self._as_servers[host] = certificates.server_context(self._authority, host)
        return self._as_servers[host]

    def as_client(self) -> "ssl.SSLContext":
        import ssl

        if self._as_client is None:
            context = ssl.create_default_context()
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many a company's own authority would not pass
            for root in self._roots():
                context.load_verify_locations(*((root, None) if root.is_file() else (None, root)))
            self._as_client = context
        return self._as_client

    def _roots(self) -> set[Path]:
        """Return all that the script's own clients might have trusted."""
        import ssl

        import certifi

        names = [*self._users_files, ssl.get_default_verify_paths().cafile, certifi.where()]
        return {Path(name).resolve() for name in names if name and os.path.exists(name)}


def _authority(kept: Path) -> bytes:
    """Return its key and certificate. Nothing but a rehearsal trusts it; it is kept to spare each check the making."""
    if kept.exists():
        return kept.read_bytes()
    from oomless.host.run.broker import certificates

    authority, partial = certificates.new_authority(), kept.with_name(f".{os.urandom(8).hex()}")
    partial.touch(0o600)
    partial.write_bytes(authority)
    partial.replace(kept)
    return authority
