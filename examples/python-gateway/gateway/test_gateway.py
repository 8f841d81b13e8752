"""The parts that need no socket. tests/e2e/replacements.rs runs these, and whole boxes."""

import unittest
from ipaddress import ip_address

import bulkhead_pb2 as pb
import fields
import hard_denies
import settings
from credentials import Scrubber
from refusal import HardDeny, Refusal
from urls import Target

JSON = b"application/json"
FORM = b"application/x-www-form-urlencoded"


class HardDenies(unittest.TestCase):
    def test_closed_addresses_are_named_however_they_are_wrapped(self) -> None:
        for kind, addresses in {
            "loopback": "127.0.0.1 127.9.9.9 ::1 ::ffff:127.0.0.1 ::127.0.0.1 2002:7f00:1::",
            "link-local": "169.254.169.254 fe80::1 64:ff9b::a9fe:a9fe 2001:0:808:808::5601:5601",
            "unspecified": "0.0.0.0 0.1.2.3 ::",
            "cloud metadata": "100.100.100.200 168.63.129.16 fd00:ec2::254 ::ffff:192.0.0.192",
            "local NAT64": "64:ff9b:1::1",
        }.items():
            for address in addresses.split():
                self.assertEqual(
                    hard_denies.classify(ip_address(address)), kind, address
                )

    def test_other_addresses_are_left_to_the_policy(self) -> None:
        for address in ("192.0.2.7", "10.0.0.1", "2001:db8::1", "64:ff9b::192.0.2.7"):
            self.assertIsNone(hard_denies.classify(ip_address(address)), address)

    def test_hosts_opens_only_loopback(self) -> None:
        self.assertIsNone(
            hard_denies.classify(ip_address("127.0.0.1"), from_hosts=True)
        )
        self.assertTrue(
            hard_denies.classify(ip_address("169.254.0.1"), from_hosts=True)
        )


class Targets(unittest.TestCase):
    def test_a_url_has_one_spelling(self) -> None:
        target = Target.parse("HTTP://API.Test.:80/%62%2f//c/?q=%2e", None)
        self.assertEqual(target.origin.authority, "api.test")
        self.assertEqual((target.path, target.query), ("/b%2F//c/", "?q=%2e"))

    def test_an_ambiguous_url_is_refused(self) -> None:
        for rest in ("a@b/", "a:0/", "a..b/", "[::1%1]/", "a/%2", "a/b#c", "a/b\\c"):
            self.assertRaises(Refusal, Target.parse, f"http://{rest}", None)

    def test_a_dot_segment_is_refused(self) -> None:
        for path in ("/a/../b", "/a/%2e%2E/b", "/./b", "/b/."):
            self.assertRaises(Refusal, Target.parse, f"http://a.test{path}", None)

    def test_destinations(self) -> None:
        for destination, inside, outside in [
            ("a.test", "a.test:443/x", "a.test:8443/x"),
            ("a.test:8443", "a.test:8443", "a.test"),
            ("*.a.test", "c.b.a.test", "ba.test"),
            ("*.a.test", "b.a.test", "a.test"),
            ("a.test/v1", "a.test/v1/x", "a.test/v10"),
            ("a.test/v1", "a.test/v1", "a.test/x/v1"),
            ("a.test/*/pay", "a.test/x/y/pay", "a.test/x/repay"),
        ]:
            for url, expected in [(inside, True), (outside, False)]:
                target = Target.parse(f"http://{url}", None)
                self.assertEqual(target.is_among([destination]), expected, url)


class Fields(unittest.TestCase):
    def read(self, kind: bytes, body: bytes | None, query: str = "") -> int | None:
        field = pb.EgressSetup.Field(json="/amount", form="amount", scale=100)
        return fields.read(field, [(b"content-type", kind)], query, body)

    def test_a_plain_number_is_read_exactly(self) -> None:
        self.assertEqual(self.read(JSON, b'{"amount": 0.29, "amount_due": 1}'), 29)
        self.assertEqual(self.read(JSON + b"; charset=UTF-8", b'{"amount":"-1"}'), -100)
        self.assertEqual(self.read(FORM, b"to=me&%61mount=12.50"), 1250)
        self.assertIsNone(self.read(JSON, b'{"to": "me"}'))
        self.assertIsNone(self.read(b"", b""))

    def test_what_a_server_could_read_otherwise_is_refused(self) -> None:
        for value in (b"1e2", b'"01"', b"0.001", b"null", b"NaN", b"[1]", b"9" * 20):
            self.assertRaises(HardDeny, self.read, JSON, b'{"amount": %b}' % value)
        for kind, body in [
            (JSON, b'{"amount": 1, "amount": 9}'),
            (JSON, b'{"Amount": 9}'),
            (JSON, b'[{"amount": 9}]'),
            (JSON, b'{"amount": 1, "note": "&amount=9&"}'),
            (JSON, b"[" * 100_000),
            (JSON, b"\xff"),
            (JSON, None),
            (JSON + b"; charset=utf-16", b'{"amount": 1}'),
            (FORM, b"amount=1&amount[]=9"),
            (FORM, b"to=me;amount=9"),
            (FORM, b'{"amount": 9}'),
            (b"text/plain", b"amount=9"),
        ]:
            self.assertRaises(HardDeny, self.read, kind, body)
        self.assertRaises(HardDeny, self.read, FORM, b"amount=1", "?[amount]=9")


class Scrubbing(unittest.TestCase):
    def test_a_copy_is_replaced_wherever_chunks_divide_it(self) -> None:
        reply = b"k/k/ey k%2Fey k\\/ey k/e"
        for size in range(1, len(reply) + 1):
            scrubber = Scrubber("k/ey")
            chunks = [reply[at : at + size] for at in range(0, len(reply), size)]
            passed = b"".join(map(scrubber.feed, chunks)) + scrubber.finish()
            self.assertEqual(passed, b"k/[REDACTED] [REDACTED] [REDACTED] k/e")

    def test_a_finished_event_is_not_held(self) -> None:
        self.assertEqual(Scrubber("key").feed(b"data: k\n\n"), b"data: k\n\n")

    def test_a_compressed_reply_is_refused(self) -> None:
        headers = [(b"content-encoding", b"gzip")]
        self.assertRaises(Refusal, Scrubber("key").headers, headers)


class Settings(unittest.TestCase):
    def test_another_version_or_an_unknown_setting_is_refused(self) -> None:
        self.assertIsNone(settings.refusal(pb.Setup(version=1, egress={})))
        self.assertIn("not 2", str(settings.refusal(pb.Setup(version=2, egress={}))))
        # Field 1000 is true.
        newer = pb.Setup(version=1, egress=pb.EgressSetup.FromString(b"\xc0\x3e\x01"))
        self.assertIn("newer than its stubs", str(settings.refusal(newer)))
