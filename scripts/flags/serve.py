"""Serve a model through OpenAI's API.

  fa-models serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000

Clients use http://127.0.0.1:8000/v1 as their base URL. It needs the serve extra.
SIGTERM or Ctrl-C lets the running answers finish; a second one ends them at once.
"""

import argparse

from . import shared

KEY_VARIABLE = "FA_MODELS_API_KEY"


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 65535, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model_arguments(parser)
    add, count = parser.add_argument_group("server").add_argument, shared.positive_int
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine alone)")
    add("--port", type=_port, default=8000, help="0 lets the system pick one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"what clients must send as a bearer token (default: ${KEY_VARIABLE})")
    add("--max-sequences", type=count, metavar="N", help="answers computed at once (default: what fits the memory)")
    add("--context", type=count, metavar="N", help="most tokens in a prompt and its answer (default: what fits)")
    add("--grace", type=count, default=25, metavar="SECONDS", help="for answers after SIGTERM (default: %(default)s)")
