from contextlib import ExitStack

import pytest

from jaxbatch.distributed.transport.link import Listener, connect
from scripts.tools.relay import Relay


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def listen(stack):
    def listen(address="127.0.0.1:0", secret=b"secret", **options):
        listener = Listener(address, secret, **options)
        stack.callback(listener.close)
        return listener

    return listen


@pytest.fixture
def pair(stack, listen):
    """The two ends of a link, and the relay between them if `relay` gives its options."""

    def pair(relay=None, **options):
        listener = listen(**options)
        address = f"127.0.0.1:{listener.port}"
        if relay is not None:
            relay = stack.enter_context(Relay(address, **relay))
            address = relay.address
        links = connect(address, b"secret", 5, **options), listener.accept(5)
        for link in links:
            stack.callback(link.close, timeout=0)
        return links if relay is None else (*links, relay)

    return pair
