"""The service's certificate, which can be replaced while it runs."""

from __future__ import annotations

import hashlib
import re
import ssl
from pathlib import Path
from typing import NoReturn

# Other replicas ask for this name. They know the first certificate by its hash, so they keep that.
REPLICA_NAME = "replica.kernelpool.invalid"


class Tls:
    """With no `key`, the certificate's file holds it too."""

    def __init__(self, cert: str, key: str | None) -> None:
        self.files = [Path(name) for name in (cert, key) if name]
        self._cert, self._key = cert, key
        self.context = self._latest = self._load()
        self.context.sni_callback = self._use_latest

    def fingerprint(self) -> str:
        """The SHA-256 of the certificate in the file."""
        text = self.files[0].read_text("latin-1")
        first = re.findall(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", text, re.S)[0]
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(first)).hexdigest()

    def reload(self) -> None:
        """New connections get what the files hold now. If that is no good, nothing changes."""
        self._latest = self._load()

    def _use_latest(
        self, connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object
    ) -> None:
        if name != REPLICA_NAME:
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
