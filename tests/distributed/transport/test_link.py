import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxbatch.distributed.transport import link
from jaxbatch.distributed.transport.frames import Message
from jaxbatch.distributed.transport.link import connect, is_loopback, parse_address
from jaxbatch.errors import InputError, LinkError, RefusedError


def hello(version=1):
    return struct.pack("<8sI32s", b"jaxbatch", version, bytes(32))


def read(connection, size):
    return connection.recv(size, socket.MSG_WAITALL)


def test_addresses_are_parsed():
    assert parse_address("node-1.example:80") == ("node-1.example", 80)
    assert parse_address("[::1]:65535") == ("::1", 65535)
    assert parse_address(":0") == ("", 0)
    for bad in ("", "host", "host:", "host:-1", "host:65536", "::1:80", "[::1]", "a b:1", "a..b:1"):
        with pytest.raises(InputError, match="HOST:PORT"):
            parse_address(bad)


def test_only_loopback_is_loopback():
    assert all(map(is_loopback, ["localhost", "127.0.0.1", "127.8.8.8", "::1", "::ffff:127.0.0.1"]))
    assert not any(map(is_loopback, ["", "0.0.0.0", "::", "192.0.2.1", "127.0.0.1.example"]))


@pytest.mark.parametrize("secret", [None, b""])
def test_listening_beyond_loopback_needs_a_secret(listen, secret, monkeypatch):
    monkeypatch.delattr(link, "_bind")
    for address in (":0", "0.0.0.0:0", "[::]:0"):
        with pytest.raises(InputError, match="needs a secret"):
            listen(address, secret)


def test_an_empty_host_listens_on_both_families(listen):
    listener = listen(":0")
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        hosts = ["127.0.0.1", "[::1]"]
    except OSError:
        hosts = ["127.0.0.1"]
    for host in hosts:
        connect(f"{host}:{listener.port}", b"secret", 5).close()
        assert listener.accept(5).peer.startswith(f"{host}:")


@pytest.mark.parametrize("secret", [b"wrong", b"secret\0", None])
def test_a_wrong_secret_is_refused(listen, secret):
    listener = listen()
    with pytest.raises(RefusedError, match=f"{listener.port}.*secret"):
        connect(f"127.0.0.1:{listener.port}", secret, 60)
    with pytest.raises(TimeoutError):
        listener.accept(0.01)


@pytest.mark.parametrize(("version", "reason"), [(2, "version 2"), (1, "secret")])
def test_a_listener_of_another_version_or_that_echoes_the_proof_is_refused(version, reason):
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        call = pool.submit(connect, f"127.0.0.1:{server.getsockname()[1]}", b"secret", 5)
        with server.accept()[0] as caller:
            read(caller, 44)
            caller.sendall(hello(version))
            caller.sendall(read(caller, 32))
        with pytest.raises(RefusedError, match=reason):
            call.result()


def test_a_recorded_handshake_cannot_be_replayed(listen):
    address = "127.0.0.1", listen().port
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        call = pool.submit(connect, f"127.0.0.1:{server.getsockname()[1]}", b"secret", 5)
        with server.accept()[0] as caller, socket.create_connection(address) as listener:
            recorded = b""
            for size in (44, 32):
                listener.sendall(said := read(caller, size))
                caller.sendall(read(listener, size))
                recorded += said
            call.result().close(timeout=0)
    with socket.create_connection(address) as listener:
        listener.sendall(recorded)
        assert read(listener, 100)[44:] == bytes(32)


def test_strangers_are_dropped_and_logged_and_keep_no_peer_out(listen, stack, caplog, monkeypatch):
    monkeypatch.setattr(link, "MAX_WAITING", 4)
    listener = listen()
    for said in [b"GET / HTTP/1.1\r\n" * 9, hello(2), hello(), *[b""] * 8]:
        stack.enter_context(socket.create_connection(("127.0.0.1", listener.port))).sendall(said)
    near = connect(f"127.0.0.1:{listener.port}", b"secret", 5)
    assert 0 < near.round_trip < 5
    near.send(Message("hi", {}))
    near.close()
    assert listener.accept(5).receive(5).kind == "hi"
    with pytest.raises(TimeoutError):
        listener.accept(0.02)
    assert "dropped 127.0.0.1" in caplog.text


def test_a_stalled_handshake_is_ended(listen):
    with socket.create_connection(("127.0.0.1", listen(silence=0.05).port), 5) as stranger:
        assert stranger.recv(1) == b""


def test_connect_waits_for_a_listener_to_come_back_to_its_port(listen):
    first = listen()
    address = f"127.0.0.1:{first.port}"
    connect(address, b"secret", 5)
    first.accept(5).close()
    with pytest.raises(LinkError, match="cannot listen"):
        listen(address)
    first.close()
    with pytest.raises(LinkError, match="closed"):
        first.accept()
    with pytest.raises(LinkError, match=f"no link to {address}"):
        connect(address, b"secret", 0.06)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(connect, address, b"secret", 5)
        time.sleep(0.06)
        listen(address).accept(5).close()
        assert call.result().peer == address
