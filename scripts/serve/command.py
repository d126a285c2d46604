"""From the command's flags to a running server."""

import argparse
import ipaddress
import os
import re
import signal
import sys

from ...modeling_common.engine.engine import Engine
from .. import options
from ..flags.serve import KEY_VARIABLE
from . import sizing
from .server import Server, listen
from .service import Service

# The most prompt tokens in a step, which is what the running answers wait for while a long prompt comes in.
CPU_CHUNK, ACCELERATOR_CHUNK = 128, 2048


def serve(args: argparse.Namespace) -> None:
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise ValueError("The API key must be one or more ASCII characters, with no spaces.")
    if options.is_split():
        raise ValueError("serve runs in one process. Start it without torchrun.")
    if args.context and args.context > (most := options.context_length(args)):
        raise ValueError(f"--context is {args.context}, but the model holds at most {most} tokens.")
    with listen(args.host, args.port) as listener:  # first, so that a port that is taken is reported at once
        host, port = listener.getsockname()[:2]
        if warning := exposure_warning(host, key):
            print(warning, file=sys.stderr)
        tokenizer, model = options.load_tokenizer(args), options.load_model(args)
        draft = options.draft_options(args, model)
        models = [model, *draft.values()]
        slots, context = sizing.choose(models, args.max_sequences, args.context)
        chunk_size = CPU_CHUNK if model.device.type == "cpu" else ACCELERATOR_CHUNK
        engine = Engine(model, slots, context, prefill_chunk_size=chunk_size, trim_windows=True, **draft)
        server = Server(Service(args.model, model, tokenizer, context), engine, key, args.grace)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.stop())
        print(
            f"Serving {args.model} at http://{f'[{host}]' if ':' in host else host}:{port}/v1 with {slots} slots of "
            f"{context} tokens (up to {slots * context * sizing.bytes_per_token(models) / 2**30:.2f} GiB of cache) "
            f"on {model.attention_kernel}",
            file=sys.stderr,
        )
        server.run(listener)


def exposure_warning(address: str, key: str | None) -> str | None:
    if key is not None or ipaddress.ip_address(address).is_loopback:
        return None
    return f"fa-models: warning: anyone who can reach {address} can use the model. Set --api-key or ${KEY_VARIABLE}."
