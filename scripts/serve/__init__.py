"""`fa-models serve`: OpenAI's API as a thin layer over `Engine`. docs/serve.md describes it.

app.py takes a request, protocol.py checks it, and service.py turns it into choices. worker.py runs those through the
engine, choice.py turns their tokens into text, and replies.py gives that OpenAI's shapes.
"""

import argparse

from ...modeling_common.support.extras import require_extra


def run(args: argparse.Namespace) -> None:
    for package in ("fastapi", "uvicorn", "llguidance", "psutil"):
        require_extra(package, "serve", "fa-models serve")
    from .command import serve

    serve(args)
