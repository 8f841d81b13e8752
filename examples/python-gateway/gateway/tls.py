"""TLS towards clients, with the box's certificate authority, and towards servers."""

import datetime
import functools
import ssl
import tempfile
from ipaddress import ip_address

import bulkhead_pb2 as pb
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID


class Tls:
    def __init__(self, setup: pb.EgressSetup) -> None:
        self._ca = x509.load_pem_x509_certificate(setup.ca_certificate_pem.encode())
        ca_key = serialization.load_pem_private_key(setup.ca_key_pem.encode(), None)
        if not isinstance(ca_key, ec.EllipticCurvePrivateKey):
            raise TypeError("the certificate authority's key is not a P-256 key")
        self._ca_key = ca_key
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._contexts = functools.lru_cache(maxsize=256)(self._make_context)

        self.to_servers = ssl.create_default_context()
        self.to_servers.set_alpn_protocols(["http/1.1"])
        for roots in setup.extra_roots_pem:
            # Only the comments around a certificate can be other than ASCII.
            ascii_roots = roots.encode("ascii", "ignore").decode()
            self.to_servers.load_verify_locations(cadata=ascii_roots)

    def to_client(self, host: str) -> ssl.SSLContext:
        return self._contexts(host, datetime.datetime.now(datetime.timezone.utc).date())

    def _make_context(self, host: str, today: datetime.date) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        pem = serialization.Encoding.PEM
        key = self._key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        # `ssl` loads a key only from a file. This one is in the gateway's own /dev/shm.
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(key + self._certify(host, today).public_bytes(pem))
            context.load_cert_chain(file.name)
        return context

    def _certify(self, host: str, today: datetime.date) -> x509.Certificate:
        name: x509.GeneralName
        try:
            name = x509.IPAddress(ip_address(host))
        except ValueError:
            name = x509.DNSName(host)
        midnight = datetime.datetime.combine(today, datetime.time())
        subject = x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "Python gateway")
        issuer = self._ca.extensions.get_extension_for_class(x509.SubjectKeyIdentifier)
        return (
            x509.CertificateBuilder()
            .subject_name(x509.Name([subject]))
            .issuer_name(self._ca.subject)
            .public_key(self._key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(midnight - datetime.timedelta(days=1))
            .not_valid_after(midnight + datetime.timedelta(days=7))
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(
                x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
                critical=False,
            )
            .add_extension(
                x509.AuthorityKeyIdentifier(issuer.value.digest, None, None),
                critical=False,
            )
            .sign(self._ca_key, hashes.SHA256())
        )
