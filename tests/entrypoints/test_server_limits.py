"""No client harms another: large requests, slow clients, and too many connections."""

import json
import socket
from contextlib import ExitStack, closing

import pytest

from tests.support.caps import HUGE_STRUCTURES, capped
from tests.support.processes import PATIENCE
from tests.support.servers import KEY, Server, eventually

URL, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "a", "max_tokens": 2, "guided_regex": "[a-z]+"}
FLAGS = ["--max-num-batched-tokens", 8, "--max-num-seqs", 8, "--page-size", 4, "--num-pages", 256]
HEAD = f"POST {URL} HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 99\r\n\r\n".encode()


@pytest.fixture(scope="module")
def server(tmp_path_factory, spelt_folder):
    more = ["--max-open-requests", 20_000, "--no-warmup"]
    with Server(tmp_path_factory.mktemp("server"), spelt_folder, *FLAGS, *more) as server:
        assert server.fetch(URL, SHORT)[0] == 200
        yield server
        assert "Traceback" not in server.process.output


@pytest.mark.parametrize("name", HUGE_STRUCTURES)
def test_a_huge_grammar_gets_an_answer_in_bounds_while_others_are_served(server, name):
    body = {"prompt": "a", "structured_outputs": HUGE_STRUCTURES[name]}
    with capped(640, 60, server.process.popen.pid), closing(server.send(URL, body)) as waiting:
        assert server.fetch(URL, SHORT | {"guided_regex": f"{name}.*"})[0] == 200
        assert waiting.getresponse().status in (200, 400)
    assert server.fetch("/health")[0] == 200


MANY = [1] * 1_400_000
USER = [{"role": "user", "content": "a"}]
LARGE_MISTAKES = {
    "messages": {"messages": MANY},
    "empty messages": {"messages": [{}] * 1_000_000},
    "content": {"messages": [{"role": "user", "content": MANY}]},
    "tool_calls": {"messages": [{"role": "assistant", "tool_calls": MANY}]},
    **{
        name: {"messages": USER, name: MANY} for name in ("tools", "stop", "bad_words", "documents")
    },
    "stop_token_ids": {"messages": USER, "stop_token_ids": [-1] * 1_000_000},
    "logit_bias": {"messages": USER, "logit_bias": {f"a{i}": 1 for i in range(300_000)}},
    "fields": {"messages": USER} | {f"a{i}": 1 for i in range(300_000)},
    "guided_choice": {"messages": USER, "guided_choice": MANY},
}


@pytest.mark.parametrize("name", LARGE_MISTAKES)
def test_megabytes_of_mistakes_get_a_short_400(server, name):
    body = json.dumps(LARGE_MISTAKES[name]).encode()
    with capped(250, 10, server.process.popen.pid):
        status, text = server.fetch(CHAT, body)
    assert status == 400 and len(text) < 600


def test_large_requests_let_others_pass_and_stop_when_their_clients_leave(server):
    body = {"prompt": [[5]] * 250, "n": 100, "max_tokens": 100, "ignore_eos": True}
    before = server.metric("generated_tokens_total")
    with capped(500, 60, server.process.popen.pid):
        with ExitStack() as clients:
            for _ in range(6):
                clients.enter_context(closing(server.send(URL, body)))
            server.wait_until_open(6 * 250)
            assert server.fetch(URL, SHORT)[0] == 200
        server.wait_until_open(0)
    assert server.metric("generated_tokens_total") - before < 6 * 25_000 * 100 / 20
    assert server.metric("pages_in_use") == 0


def test_choices_are_limited_over_all_requests_and_in_what_they_repeat(server):
    body = {"prompt": [5] * 100, "n": 65_536, "max_tokens": 100}
    assert "lower n" in server.fetch(URL, body | {"prompt_logprobs": 0})[1]
    with ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(closing(server.send(URL, body)))
        server.wait_until_open(4)
        assert server.fetch(URL, body)[0] == 429
        assert server.fetch(URL, SHORT)[0] == 200
    server.wait_until_open(0)


def connect(server, stack, sent=b""):
    client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE))
    client.sendall(sent)
    return client


def answer(client):
    """The status and the message, once the server has closed the connection."""
    head, _, body = b"".join(iter(lambda: client.recv(1 << 16), b"")).partition(b"\r\n\r\n")
    return (int(head.split()[1]), json.loads(body)["error"]["message"]) if head else None


def test_slow_and_silent_clients_lose_their_connections(tmp_path, spelt_folder):
    limits = ["--client-timeout", 2, "--max-connections", 8, "--no-warmup"]
    with Server(tmp_path, spelt_folder, *FLAGS, *limits) as server, ExitStack() as stack:
        silent, *slow = (connect(server, stack, sent) for sent in (b"", HEAD[:20], HEAD + b"{"))
        assert answer(silent) is None
        assert list(map(answer, slow)) == [(408, "the request took more than 2 s to arrive")] * 2
        assert answer(connect(server, stack, HEAD[:-4] + b"\r\nA: " + b"a" * 66_000))[0] == 431
        assert "Traceback" not in server.process.output


def test_idle_connections_make_room_and_a_half_sent_body_gets_503_at_the_end(
    tmp_path, spelt_folder
):
    limits = ["--max-connections", 8, "--drain-timeout", 0, "--no-warmup"]
    with Server(tmp_path, spelt_folder, *FLAGS, *limits) as server, ExitStack() as stack:
        idle = [connect(server, stack) for _ in range(20)]
        assert [answer(client) for client in idle[:12]] == [None] * 12
        half_sent = connect(server, stack, HEAD + b"{")
        eventually(lambda: server.fetch("/health")[0] == 200)
        server.process.popen.terminate()
        assert answer(half_sent) == (503, "the server is shutting down")
        assert server.process.popen.wait(PATIENCE) == 0
        assert "Traceback" not in server.process.output
