"""The service's certificate, which can be replaced while it runs."""

from __future__ import annotations

import ssl
from pathlib import Path
from typing import NoReturn


class Tls:
    """With no `key`, the certificate's file holds it too."""

    def __init__(self, cert: str, key: str | None) -> None:
        self.files = [Path(name) for name in (cert, key) if name]
        self._cert, self._key = cert, key
        self.context = self._latest = self._load()
        self.context.sni_callback = self._use_latest

    def reload(self) -> None:
        """New connections get what the files hold now. If that is no good, nothing changes."""
        self._latest = self._load()

    def _use_latest(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._latest

    def _load(self) -> ssl.SSLContext:
        for file in self.files:
            file.open("rb").close()  # OpenSSL's own error would not name the file
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self._cert, self._key, self._refuse_password)
        except ssl.SSLError as error:
            raise ValueError(
                f"{' and '.join(map(str, self.files))} cannot be used for TLS ({error.strerror}). "
                "tls_cert is a certificate chain in PEM, and tls_key the private key of its first."
            ) from None
        return context

    def _refuse_password(self) -> NoReturn:
        raise ValueError(f"The key in {self.files[-1]} is encrypted. Give one with no passphrase.")
