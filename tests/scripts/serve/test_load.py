"""Clients that leave, wait or crowd in. Steps are held back by hand, so nothing here depends on speed."""

import itertools
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import openai
import psutil
import pytest

from fa_models.scripts.serve import limits
from tests.scripts.messages import user
from tests.text.test_constraints import SCHEMA

from .servers import CONTEXT, PATIENCE, command_running, result_of, running, wait_until

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
LONG = {"prompt": "hello", "max_tokens": CONTEXT - 10, "temperature": 0}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_at_the_next_step(served, stream):
    with served.held() as wait_for_a_step:
        connection = served.send(COMPLETE, LONG | {"stream": stream, "n": 6})  # two of them have no slot yet
        wait_for_a_step()
        connection.close()
        wait_until(lambda: served.load() == 0)
    wait_until(lambda: not served.engine.is_busy)
    ends = [(request.finish_reason, len(request.generated_tokens)) for request in served.engine.requests[-6:]]
    assert ends == [("cancelled", 1)] * 4 + [("cancelled", 0)] * 2


def test_a_client_that_leaves_during_its_body_is_no_error(served, capfd):
    served.send(COMPLETE, b"{", **{"Content-Length": "99"}).close()
    served.complete("hello")
    assert capfd.readouterr().err == ""


def test_a_client_that_does_not_read_holds_nobody_up(served, expected):
    body = {"messages": [user("a")], "max_tokens": 60, "n": 4, "logprobs": True, "top_logprobs": 20, "stream": True}
    with served.held() as wait_for_a_step:
        slow = served.send(CHAT, body | {"temperature": 0})
        wait_for_a_step()
        ours = slow.sock.getsockname()
        (transport,) = (c.transport for c in served.server._http.server_state.connections if tuple(c.client) == ours)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
    assert served.complete("hello").choices[0].text == expected("hello")  # it needs one of their slots
    wait_until(lambda: transport.get_write_buffer_size() > 0 and not served.engine.is_busy)
    assert len(result_of(slow)[1]) == 4 + 4 * 60


def test_a_full_queue_is_refused_at_once(served, monkeypatch):
    monkeypatch.setattr(limits, "WAITING_ANSWERS", 2)
    with served.held() as wait_for_a_step:
        taken = served.send(COMPLETE, {"prompt": "hello", "n": 6})
        wait_for_a_step()
        with pytest.raises(openai.RateLimitError, match="queue"):
            served.complete("hello")
    assert len(result_of(taken)[1]["choices"]) == 6
    served.complete("hello")


def test_running_streams_get_tokens_while_a_long_prompt_comes_in(checkpoint):
    with running(checkpoint, prefill_chunk_size=128) as served:
        with served.held() as wait_for_a_step:
            stream = served.send(COMPLETE, LONG | {"stream": True, "max_tokens": 20})
            wait_for_a_step()
            long = served.send(COMPLETE, {"prompt": [5] * 2000, "max_tokens": 1})
            wait_until(lambda: served.load() == 2)
            requests, counts = served.engine.requests, []
            served.engine.before_step = lambda: counts.append([len(each.generated_tokens) for each in requests])
        assert result_of(long)[0] == result_of(stream)[0] == 200
    assert counts[:17] == [[1 + step, step // 16] for step in range(17)]


def test_a_step_that_fails_ends_its_answers_and_the_server_goes_on(served, expected, monkeypatch):
    def fail():
        raise MemoryError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(served.engine, "before_step", fail)
        with pytest.raises(openai.InternalServerError, match="out of memory"):
            served.complete("hello")
        with pytest.raises(openai.APIError, match="out of memory"):
            list(served.complete("hello", stream=True))
    assert served.complete("hello").choices[0].text == expected("hello")


@pytest.mark.parametrize(("grace", "status"), [(300, 200), (0, 503)])
def test_stopping_lets_answers_finish_for_the_grace_period(checkpoint, grace, status, monkeypatch):
    monkeypatch.setattr("fa_models.scripts.serve.server.LAST_WORDS", 300)
    with running(checkpoint, grace=grace) as served:
        with served.held() as wait_for_a_step:
            connection = served.send(COMPLETE, LONG | {"max_tokens": 9})
            wait_for_a_step()
            served.server.stop()
            wait_until(lambda: not served.server._http.servers[0].is_serving())
        assert result_of(connection)[0] == status


def test_a_stalled_client_does_not_outlast_a_second_signal(checkpoint, capfd, monkeypatch):
    monkeypatch.setattr("fa_models.scripts.serve.server.LAST_WORDS", 0)
    with running(checkpoint, grace=2 * PATIENCE) as served:
        stalled = served.send(COMPLETE, b"{", **{"Content-Length": "99"})
        wait_until(lambda: served.server._http.server_state.tasks)
        served.server.stop()
        served.server.stop()
        with pytest.raises(ConnectionError):
            result_of(stalled)
    assert capfd.readouterr().err == ""


def test_a_prefix_that_cannot_be_copied_does_not_end_the_server(served, expected, monkeypatch):
    served.complete([7] * 30)
    with monkeypatch.context() as patch:
        patch.setattr(served.engine._cache, "copy_slots", Mock(side_effect=MemoryError("out of memory")))
        with pytest.raises(openai.InternalServerError, match="out of memory"):
            served.complete([7] * 10)
    assert served.complete("hello").choices[0].text == expected("hello")


def mixed_request(generator):
    def words(most):
        return " ".join(generator.choices(["the", "cat", "hello", "né", "</s>", "one"], k=generator.randint(1, most)))

    body = {"max_tokens": generator.randint(1, 12), "seed": generator.randrange(99), "stream": generator.random() < 0.5}
    body |= generator.choice([{"temperature": 0}, {}, {"top_p": 0.8}, {"n": 3}, {"frequency_penalty": 1}])
    body |= generator.choice([{}, {"stop": ["e", "at"]}, {"logit_bias": {"70": 4}}])
    if generator.random() < 0.4:
        return COMPLETE, body | {"prompt": words(150)} | generator.choice([{}, {"echo": True, "logprobs": 2}])
    body |= generator.choice(
        [
            *({}, {"logprobs": True}),
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "max_tokens": 24},
            {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
        ]
    )
    return CHAT, body | {"messages": [user(words(30))]}


def essence(result):
    """Each choice's text and its reason for ending."""
    status, reply = result
    found = {}
    for choice in (choice for part in (reply if isinstance(reply, list) else [reply]) for choice in part["choices"]):
        text = choice["text"] if "text" in choice else choice.get("message", choice.get("delta")).get("content") or ""
        found[choice["index"]] = found.get(choice["index"], ("",))[0] + text, choice["finish_reason"]
    return status, found


@pytest.mark.slow
def test_soak(checkpoint):
    generator = random.Random(0)
    good = [mixed_request(generator) for _ in range(100)]
    bad = [b"{", {"prompt": "a", "n": 0}, {"prompt": [1] * 999}, {"prompt": "a", "best_of": 2}]
    with command_running(checkpoint, "--dtype", "float32", "--max-sequences", "6", "--context", "768") as client:
        alone = [essence(client.call(*request)) for request in good]
        assert {status for status, _ in alone} == {200}

        def act(seed):
            generator = random.Random(seed)
            number, luck = generator.randrange(len(good)), generator.random()
            if luck < 0.1:
                assert client.call(COMPLETE, generator.choice(bad))[0] == 400
            elif luck < 0.25:
                connection = client.send(COMPLETE, LONG | {"max_tokens": 700, "stream": luck < 0.2})
                if luck < 0.15:
                    connection.getresponse().readline()
                connection.close()
            else:
                assert essence(client.call(*good[number])) == alone[number]

        sizes = []
        with ThreadPoolExecutor(12) as pool:
            for start, end in itertools.pairwise(range(0, 2001, 500)):
                list(pool.map(act, range(start, end)))
                wait_until(lambda: client.load() == 0)
                sizes.append(psutil.Process(client.process.pid).memory_info().rss / 2**20)
        print("MiB after each 500 requests:", sizes)
        assert sizes[-1] - sizes[1] < 8
        client.process.terminate()
        assert (client.process.stdout.read(), client.process.wait()) == ("", 0)
