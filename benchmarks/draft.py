"""How much faster a target decodes with a draft, on a dozen ordinary prompts.

python benchmarks/draft.py [--target MODEL] [--draft MODEL] [--useless] [--tokens N] [--prompts FIRST:STOP]

Each prompt is answered greedily without the draft and then with it. The time runs from the first token to the last, so
it includes the draft's reading of the prompt, and its learning of the step times during the first prompt.
"""

import argparse
import statistics

from generation import SMOL, Clock

from fa_models import AutoConfig, AutoModelForCausalLM, AutoTokenizer

PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me step-by-step instructions for making a cup of tea.",
    "What is the difference between a virus and a bacterium?",
    "Write a SQL query that lists the ten customers with the most orders, and explain it.",
    "Write a polite email that asks my landlord to repair the heating.",
    "How does a bill become a law in the United States?",
    "Write a JavaScript function that removes the duplicates from an array.",
    "List five tips for sleeping better, with a sentence on each.",
    "What caused the First World War?",
    "Implement binary search in C.",
    "Explain how to change a flat bicycle tyre.",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default=SMOL)
    parser.add_argument("--useless", action="store_true", help="give the draft random weights")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--prompts", default=":", help="a slice of the twelve")
    args = parser.parse_args()
    target, tokenizer = AutoModelForCausalLM.from_pretrained(args.target), AutoTokenizer.from_pretrained(args.target)
    if args.useless:
        draft = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.draft)).eval()
    else:
        draft = AutoModelForCausalLM.from_pretrained(args.draft)

    def answer(ids, **options):
        tokens = target.generate(ids, max_new_tokens=args.tokens, streamer=(clock := Clock()), **options)
        return tokens.tolist(), (len(clock.times) - 2) / (clock.times[-1] - clock.times[1])

    target.generate(tokenizer.encode("Hello", return_tensors="pt"), max_new_tokens=3)  # its first step is audited
    ratios = []
    for prompt in PROMPTS[slice(*(int(end) if end else None for end in args.prompts.split(":")))]:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        (expected, alone), (tokens, drafted) = answer(ids), answer(ids, assistant_model=draft)
        ratios.append(drafted / alone)
        verdict = "same tokens" if tokens == expected else "OTHER TOKENS"
        print(f"{alone:6.1f} to {drafted:6.1f} tokens/s  {ratios[-1]:.2f}x  {verdict}  {prompt[:50]}", flush=True)
    print(f"median {statistics.median(ratios):.2f}x, lowest {min(ratios):.2f}x, highest {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
