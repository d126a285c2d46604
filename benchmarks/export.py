"""Measures exported files: their size, their speed, and how often they pick the float32 model's next token.

python benchmarks/export.py FOLDER [float32.pt2 int4.pte ...]

A file that FOLDER lacks is exported first, which takes minutes.
"""

import argparse
import time
from pathlib import Path

import torch

import fa_models
from fa_models.modeling_common.export import formats
from fa_models.scripts.main import main as command

FILES = ("float32.pt2", "float32.pte", "int8.pte", "int4.pte")
CACHE, CHUNK, NEW_TOKENS = 1024, 128, 64
QUESTIONS = (
    "What is gravity?",
    "Explain how a rainbow forms.",
    "Write a Python function that reverses a string.",
    "Give me three tips for sleeping well.",
)


def open_program(model: str, path: Path) -> formats.Program:
    file_format = "executorch" if path.suffix == ".pte" else "pt2"
    if not path.exists():
        flags = ["--format", file_format, "--max-cache-len", str(CACHE), "--max-chunk-len", str(CHUNK)]
        flags += ["--quantize" if path.stem.startswith("int") else "--dtype", path.stem]
        if status := command(["export", model, "--output", str(path), *flags]):
            raise SystemExit(status)
    return formats.load(file_format, path)


def feed(program: formats.Program, tokens: list[int], start: int) -> int:
    """Runs `tokens` from position `start`, and returns the likeliest next token."""
    return int(program(torch.tensor([tokens]), torch.arange(start, start + len(tokens))).argmax())


def speeds(program: formats.Program) -> tuple[float, float]:
    """Tokens a second for a prompt of one chunk, and for decoding after it. The best of three."""
    prefill, decode = [], []
    for _ in range(3):
        began = time.perf_counter()
        token = feed(program, list(range(CHUNK)), 0)
        prefilled = time.perf_counter()
        for position in range(CHUNK, CHUNK + NEW_TOKENS):
            token = feed(program, [token], position)
        prefill.append(CHUNK / (prefilled - began))
        decode.append(NEW_TOKENS / (time.perf_counter() - prefilled))
    return max(prefill), max(decode)


def count_agreeing(program: formats.Program, prompt: list[int], answer: list[int]) -> int:
    """How many of the answer's tokens the program would pick, when it is given the tokens before each."""
    picks = [feed(program, prompt, 0)]
    picks += [feed(program, [token], position) for position, token in enumerate(answer[:-1], len(prompt))]
    return sum(pick == token for pick, token in zip(picks, answer, strict=True))


def greedy(program: formats.Program, prompt: list[int], eos: int) -> list[int]:
    answer = [feed(program, prompt, 0)]
    while answer[-1] != eos and len(answer) < NEW_TOKENS:
        answer.append(feed(program, answer[-1:], len(prompt) + len(answer) - 1))
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", nargs="*", default=FILES, help="each a dtype or a scheme, then .pt2 or .pte")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    tokenizer = fa_models.AutoTokenizer.from_pretrained(args.model)
    model = fa_models.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    cases = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        output = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
        cases.append((prompt, output[0, len(prompt) :].tolist()))

    for name in args.files:
        program = open_program(args.model, args.folder / name)
        agreeing, total = sum(count_agreeing(program, *case) for case in cases), sum(len(case[1]) for case in cases)
        prefill, decode = speeds(program)
        print(
            f"{name}: {(args.folder / name).stat().st_size / 1e6:.0f} MB, {agreeing} of {total} tokens agree, "
            f"prefill {prefill:.0f} tokens/s, decode {decode:.1f} tokens/s"
        )
        print(f"  {tokenizer.decode(greedy(program, cases[0][0], tokenizer.eos_token_id))!r}", flush=True)


if __name__ == "__main__":
    main()
