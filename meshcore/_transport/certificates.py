"""What each end of a TLS connection shows, and what it accepts.

By default the acceptor shows a certificate that its process has made, and the dialler accepts any.
The key's proof then covers that certificate, as in RFC 5929's tls-server-end-point, so it holds on
this connection only. No clock is read, and nobody learns anything from which to guess the key.

`cryptography` is slow to import, so a process that has no TCP socket never does.
"""

import datetime
import functools
import ssl
from pathlib import Path
from typing import NamedTuple

from meshcore._base.config import TLS
from meshcore._base.errors import AuthenticationError
from meshcore._native.linux import memfd_create


class Identity(NamedTuple):
    context: ssl.SSLContext
    certificate: bytes  # in DER


@functools.cache
def own_identity() -> Identity:
    """For an acceptor. Its private key is never on a disk. Raises `OSError`."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=meshcore")
    always = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *always).sign(
        key, hashes.SHA256()
    )
    context = _context(ssl.PROTOCOL_TLS_SERVER, ssl.CERT_NONE)
    with open(memfd_create("certificate"), "wb", 0) as file:  # `ssl` takes nothing but a path
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        file.write(certificate.public_bytes(Encoding.PEM))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return Identity(context, certificate.public_bytes(Encoding.DER))


@functools.cache
def _anonymous() -> ssl.SSLContext:
    return _context(ssl.PROTOCOL_TLS_CLIENT, ssl.CERT_NONE)


class Certificates:
    """With `tls`, each end must also show a certificate that its CA has signed, for any name."""

    def __init__(self, tls: TLS | None) -> None:
        self._dialler = _from_files(ssl.PROTOCOL_TLS_CLIENT, tls).context if tls else None
        self._acceptor = _from_files(ssl.PROTOCOL_TLS_SERVER, tls) if tls else None

    def for_dialling(self) -> ssl.SSLContext:
        return self._dialler or _anonymous()

    def for_accepting(self) -> Identity:
        return self._acceptor or own_identity()


def _context(protocol: int, verify_mode: ssl.VerifyMode) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = verify_mode
    if protocol == ssl.PROTOCOL_TLS_SERVER:
        context.num_tickets = 0
    return context


def _from_files(protocol: int, tls: TLS) -> Identity:
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    context = _context(protocol, ssl.CERT_REQUIRED)
    files = f"the CA {tls.ca!r}"
    try:
        context.load_verify_locations(tls.ca)
        files = f"the certificate {tls.cert!r} and its key {tls.key or tls.cert!r}"
        context.load_cert_chain(tls.cert, tls.key, password=b"")  # or OpenSSL would prompt for one
        certificate = x509.load_pem_x509_certificate(Path(tls.cert).read_bytes())
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise AuthenticationError(f"cannot use {files}: {why}") from None
    return Identity(context, certificate.public_bytes(Encoding.DER))
