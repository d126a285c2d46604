"""`fa-models generate --input --output`: many prompts through the engine."""

import argparse
import collections
import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tqdm import tqdm

from ..modeling_common.causal_lm import CausalLM
from ..modeling_common.engine.engine import Engine
from ..modeling_common.engine.request import Request
from ..modeling_common.text.incremental import decode_after
from ..modeling_common.text.tokenizer import AutoTokenizer
from . import jsonl, options
from .answer import answer_limit, encode_chat, encode_prompt, generate_one, is_plain_text, stop_ids


class Job(NamedTuple):
    line: int
    request: jsonl.Request
    prompt: list[int]
    limit: int  # of new tokens
    continues: bool  # the answer goes on with the prompt's text, and is not a new message


def answer_file(args: argparse.Namespace) -> None:
    # Whatever can be refused is refused before the weights load and before the output is touched.
    decoding = options.sampling_options(args)
    jobs, total, kept_bytes = options.from_leader(args, lambda: _read_jobs(args))
    if not jobs:
        return
    tokenizer = options.load_tokenizer(args)
    decoding |= options.schema_options(args, tokenizer)
    model = options.load_model(args)
    answers = _answer_all(model, tokenizer, jobs, args.batch_size, decoding)
    if not options.is_leader():
        collections.deque(answers, maxlen=0)  # it takes part in every step, and writes nothing
        return

    output, done, tokens, start = None, total - len(jobs), 0, time.perf_counter()
    stops = stop_ids(model, tokenizer)
    try:
        with tqdm(total=total, initial=done, unit="prompt", disable=None) as progress:
            for job, generated in answers:
                ids = list(itertools.takewhile(lambda index: index not in stops, generated))
                text = decode_after(tokenizer, job.prompt if job.continues else (), ids, skip_special_tokens=True)
                cut_off = len(ids) == job.limit and not any(stop in text for stop in args.stop_strings or ())
                # Opened late, so that a run that fails at once leaves an earlier output as it was.
                output = output or _open_output(args.output, kept_bytes, args.resume or args.overwrite)
                output.write(jsonl.format_answer(job.line, job.request, text, "length" if cut_off else "stop"))
                output.flush()
                done, tokens = done + 1, tokens + len(ids)
                progress.update()
    finally:
        if output is not None:
            output.close()
            if done < total:
                print(f"[{done} of {total} answers are in {args.output}; --resume adds the rest]", file=sys.stderr)
    rate = tokens / (time.perf_counter() - start)
    print(f"[{model.attention_kernel}: {len(jobs)} answers, {tokens} tokens, {rate:.1f} tokens/s]", file=sys.stderr)


def _read_jobs(args: argparse.Namespace) -> tuple[list[Job], int, int]:
    """The lines that have no answer yet, how many lines there are, and how many bytes of the output to keep."""
    requests = jsonl.read_requests(args.input)
    _check_output(args)
    resuming = args.resume and args.output.exists()
    answered, kept_bytes = jsonl.read_answered(args.output, requests) if resuming else (set(), 0)
    if len(answered) == len(requests):
        print(f"[{args.output} already has all {len(requests)} answers]", file=sys.stderr)
        return [], len(requests), kept_bytes
    tokenizer, context = options.load_tokenizer(args), options.context_length(args)
    jobs = [_job(args, tokenizer, context, line, request) for line, request in requests.items() if line not in answered]
    return jobs, len(requests), kept_bytes


def _check_output(args: argparse.Namespace) -> None:
    output = args.output
    if not output.parent.is_dir():
        raise FileNotFoundError(f"The folder of --output, {output.parent}, doesn't exist.")
    if output.exists():
        if not output.is_file():
            raise ValueError(f"--output must be a file, and {output} is not.")
        if output.samefile(args.input):
            raise ValueError("--input and --output are the same file.")
        if not (args.resume or args.overwrite):
            raise FileExistsError(f"{output} exists. Add --resume to continue it, or --overwrite to replace it.")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise PermissionError(f"There is no permission to write {output}.")


def _open_output(path: Path, kept_bytes: int, may_exist: bool) -> BinaryIO:
    output = path.open("a+b" if may_exist else "xb")
    output.truncate(kept_bytes)
    if kept_bytes:
        output.seek(kept_bytes - 1)
        if output.read(1) != b"\n":
            output.write(b"\n")
    return output


def _job(args: argparse.Namespace, tokenizer: AutoTokenizer, context: int, line: int, request: jsonl.Request) -> Job:
    try:
        if "prompt" in request:
            prompt = encode_prompt(tokenizer, request["prompt"], args.system, args.raw)
            continues = is_plain_text(tokenizer, args.system, args.raw)
        else:
            prompt = encode_chat(tokenizer, request["messages"], args.system, request.get("tools"))
            continues = request["messages"][-1]["role"] == "assistant"
        return Job(line, request, prompt, answer_limit(len(prompt), args.max_new_tokens, context), continues)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{args.input}, line {line}: {error}") from error


def _answer_all(
    model: CausalLM, tokenizer: AutoTokenizer, jobs: list[Job], at_once: int, decoding: dict[str, Any]
) -> Iterator[tuple[Job, list[int]]]:
    """Each job with its answer's tokens, as soon as that ends. A line that fails doesn't hold the others up."""

    def settings_of(job: Job) -> dict[str, Any]:
        seed = {"seed": decoding["seed"] + job.line - 1} if "seed" in decoding else {}  # equal prompts differ
        return decoding | seed | {"max_new_tokens": job.limit}

    if (model.generation_config.num_beams or 1) > 1:  # the checkpoint asks for beams, which only `generate` has
        yield from ((job, generate_one(model, tokenizer, job.prompt, **settings_of(job))) for job in jobs)
        return
    engine = Engine(model, min(at_once, len(jobs)), max(len(job.prompt) + job.limit for job in jobs), trim_windows=True)
    waiting, running, failures = iter(jobs), dict[Request, Job](), list[str]()
    while True:
        for job in itertools.islice(waiting, at_once - len(running)):
            running[engine.add(job.prompt, tokenizer=tokenizer, **settings_of(job))] = job
        if not running:
            break
        for request in filter(Request.is_finished, engine.step()):
            job = running.pop(request)
            if request.error is None:
                yield job, request.generated_tokens
            else:
                failures.append(f"Line {job.line} has no answer: {request.error}")
    if failures:
        raise RuntimeError(failures[0] + (f" {len(failures) - 1} more lines failed." if failures[1:] else ""))
