'''Talk with a model.

/reset         forget the conversation, but not the system prompt
/exit, Ctrl-D  leave
"""            start or end a message of several lines
Ctrl-C         stop the answer and keep the conversation
'''

import argparse

from . import shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument(
        "--context", type=shared.positive_int, metavar="N", help="tokens to remember (default: all that the model can)"
    )
    shared.add_sampling_arguments(parser)
