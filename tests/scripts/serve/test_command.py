import signal
import sys

import pytest

from fa_models import AutoModelForCausalLM
from fa_models.scripts.serve import sizing
from fa_models.scripts.serve.command import exposure_warning
from fa_models.scripts.serve.server import listen
from tests.scripts.messages import user

from .servers import command_running


@pytest.mark.slow
def test_it_serves_logs_neither_keys_nor_prompts_and_finishes_its_answers_after_sigterm(checkpoint, expected):
    flags = "--max-sequences", "3", "--grace", "300"
    with command_running(checkpoint, *flags, key="sesame", FA_MODELS_API_KEY="sesame") as client:
        assert "3 slots of 4096 tokens" in client.first_line and "sesame" not in client.first_line
        assert client.call("/v1/models?key=sesame")[0] == 401
        assert client.chat([user("hello")]).choices[0].message.content == expected([user("hello")])
        stream = client.complete("the cat", max_tokens=1000, stream=True, stream_options={"include_usage": True})
        client.process.send_signal(signal.SIGTERM)
        assert b'"completion_tokens": 1000' in stream.response.read()
        assert (client.process.stdout.read(), client.process.wait()) == ("", 0)


def test_what_cannot_work_is_refused_before_the_weights_load(command, checkpoint, monkeypatch):
    monkeypatch.delattr(AutoModelForCausalLM, "from_pretrained")
    with listen("127.0.0.1", 0) as taken:
        for flags, cause in (
            (["--port", taken.getsockname()[1]], "Can't listen on port"),
            (["--port", 65536], "0 to 65535"),
            (["--port", 0, "--context", 4097], "at most 4096"),
            (["--port", 0, "--api-key", ""], "API key"),
        ):
            status, _, err = command("serve", checkpoint, *flags)
            assert status != 0 and cause in err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "'.[serve]'" in command("serve", checkpoint, "--port", 0)[2]


def test_only_an_exposed_server_with_no_key_warns():
    assert all("--api-key" in exposure_warning(address, None) for address in ("0.0.0.0", "::", "192.0.2.1"))
    assert exposure_warning("0.0.0.0", "key") is exposure_warning("127.0.0.1", None) is exposure_warning("::1", None)
    assert exposure_warning("::1", None) is None


@pytest.mark.parametrize(
    ("tokens", "asked", "chosen"),
    [
        (10**7, (None, None), (8, 131072)),
        (100_000, (None, None), (8, 12288)),
        (10_000, (None, None), (2, 4864)),
        (1000, (None, None), (1, 768)),
        (100_000, (2, None), (2, 49920)),
        (100_000, (None, 30_000), (3, 30_000)),
        (1000, (16, 8192), (16, 8192)),
    ],
)
def test_the_defaults_fit_half_of_the_free_memory(checkpoint, monkeypatch, tokens, asked, chosen):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, max_position_embeddings=131072)
    monkeypatch.setattr(sizing, "free_bytes", lambda device: 2 * tokens * 1024)  # 2 layers of 2 x 64 floats
    assert sizing.choose([model], *asked) == chosen


def test_a_containers_limit_counts(checkpoint, monkeypatch, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    monkeypatch.setattr(sizing, "CONTAINER", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert sizing.choose([model], None, None) == (8, 4096)
    (tmp_path / "memory.max").write_text("1000000\n")
    with pytest.raises(MemoryError, match="free memory"):
        sizing.choose([model], None, None)
