"""`fa-models generate --input --output`: many prompts, batched by length."""

import argparse
import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tqdm import tqdm

from ..modeling_common.causal_lm import CausalLM
from ..modeling_common.text.tokenizer import AutoTokenizer
from . import jsonl, options
from .answer import answer_limit, encode_chat, encode_prompt, stop_ids


class Job(NamedTuple):
    line: int
    request: jsonl.Request
    prompt: list[int]
    limit: int  # of new tokens


def answer_file(args: argparse.Namespace) -> None:
    # Whatever can be refused is refused before the weights load and before the output is touched.
    decoding = options.sampling_options(args)
    requests = jsonl.read_requests(args.input)
    _check_output(args)
    resuming = args.resume and args.output.exists()
    answered, kept_bytes = jsonl.read_answered(args.output, requests) if resuming else (set(), 0)
    if len(answered) == len(requests):
        print(f"[{args.output} already has all {len(requests)} answers]", file=sys.stderr)
        return
    tokenizer = options.load_tokenizer(args)
    context = options.context_length(args)
    jobs = [_job(args, tokenizer, context, line, request) for line, request in requests.items() if line not in answered]
    model = options.load_model(args)
    tokenizer.pad_token_id = tokenizer.eos_token_id or 0  # any id will do under the mask

    output, done, tokens, start = None, len(answered), 0, time.perf_counter()
    try:
        with tqdm(total=len(requests), initial=done, unit="prompt", disable=None) as progress:
            for batch in _batches(jobs, args.batch_size):
                lines, count = _answer_batch(model, tokenizer, batch, decoding)
                # Opened late, so that a run that fails at once leaves an earlier output as it was.
                output = output or _open_output(args.output, kept_bytes, args.resume or args.overwrite)
                output.write(lines)
                output.flush()
                done, tokens = done + len(batch), tokens + count
                progress.update(len(batch))
    finally:
        if output is not None:
            output.close()
            if done < len(requests):
                print(
                    f"[{done} of {len(requests)} answers are in {args.output}; --resume adds the rest]", file=sys.stderr
                )
    rate = tokens / (time.perf_counter() - start)
    print(f"[{model.attention_kernel}: {len(jobs)} answers, {tokens} tokens, {rate:.1f} tokens/s]", file=sys.stderr)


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
        else:
            prompt = encode_chat(tokenizer, request["messages"], args.system, request.get("tools"))
        return Job(line, request, prompt, answer_limit(len(prompt), args.max_new_tokens, context))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{args.input}, line {line}: {error}") from error


def _batches(jobs: list[Job], size: int) -> Iterator[list[Job]]:
    """Longest first, so that a lack of memory shows at once. A prompt never shortens its neighbours' answers."""
    by_length = sorted(jobs, key=lambda job: -len(job.prompt))
    for _, same_limit in itertools.groupby(by_length, key=lambda job: job.limit):
        while batch := list(itertools.islice(same_limit, size)):
            yield batch


def _answer_batch(
    model: CausalLM, tokenizer: AutoTokenizer, batch: list[Job], decoding: dict[str, Any]
) -> tuple[bytes, int]:
    """The batch's lines for the answer file, and how many tokens its answers have."""
    inputs = tokenizer.pad({"input_ids": [job.prompt for job in batch]}, padding_side="left", return_tensors="pt")
    # A finished row is filled with a stop id, so the first of those marks its end whatever stopped it.
    stops = stop_ids(model, tokenizer) or [tokenizer.pad_token_id]
    decoding = decoding | {"max_new_tokens": batch[0].limit, "pad_token_id": stops[0]}
    if "seed" in decoding:  # or a prompt that is repeated across batches would repeat its answer
        decoding["seed"] += batch[0].line - 1
    rows = model.generate(**inputs.to(model.device), tokenizer=tokenizer, **decoding)
    lines, count = b"", 0
    for job, row in zip(batch, rows[:, inputs.input_ids.shape[1] :].tolist(), strict=True):
        ids = list(itertools.takewhile(lambda index: index not in stops, row))
        text = tokenizer.decode(ids, skip_special_tokens=True)
        cut_off = len(ids) == job.limit and not any(stop in text for stop in decoding.get("stop_strings", ()))
        lines += jsonl.format_answer(job.line, job.request, text, "length" if cut_off else "stop")
        count += len(ids)
    return lines, count
