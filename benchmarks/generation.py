"""The figures of docs/performance.md that compare this library with itself.

python benchmarks/generation.py [CHECK ...]

Each check runs its settings in turn, several times, and prints medians and their ratio to the first setting's.
"""

import copy
import statistics
import subprocess
import sys
import tempfile
import time
import types
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import fa_models
from fa_models import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Engine, Gemma2Config, MistralConfig, StaticCache
from fa_models.modeling_common.kernels.cpu import library
from fa_models.scripts.bench.worker import peak_resident_bytes

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "The lighthouse stands on a low spit of shingle at the mouth of the river. It was built in 1874, after three ships "
    "were lost in a single winter, and for ninety years two keepers lived in the cottage at its foot. They trimmed the "
    "lamp at dusk, wound the clockwork every four hours, and wrote the weather in a ledger that the village museum "
    "still keeps. The light was made automatic in 1964. Today the cottage is a small hotel, and visitors who climb "
    "the tower on a clear morning can see the hills on the far side of the bay."
)


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def prefill_ms(model, ids, **settings):
    start = time.perf_counter()
    model.generate(ids, max_new_tokens=1, **settings)
    return 1e3 * (time.perf_counter() - start)


def step_ms(model, ids, tokens, **settings):
    model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, streamer=(clock := Clock()), **settings)
    return 1e3 * (clock.times[-1] - clock.times[1]) / (tokens - 1)


def compare(unit, settings, repeats=7):
    samples = {name: [] for name in settings}
    for _ in range(repeats):
        for name, measure in settings.items():
            samples[name].append(measure())
    first = statistics.median(next(iter(samples.values())))
    for name, values in samples.items():
        median = statistics.median(values)
        print(f"  {name:34} {median:9.2f} {unit} ({min(values):.2f} to {max(values):.2f})  {median / first:.2f}x")


def random_ids(*shape):
    return torch.randint(10, 30000, shape, generator=torch.Generator().manual_seed(0))


def kernels():
    """Each instruction set that the processor has, and each precision on the best one, with a 512-token prompt."""
    ids, best = random_ids(1, 512), library.SUPPORTED_SETS[-1]
    dtypes = ("bfloat16", "float16", "float32")
    models = {dtype: AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype) for dtype in dtypes}
    pairs = [(name, dtypes[0]) for name in reversed(library.SUPPORTED_SETS)] + [(best, dtype) for dtype in dtypes[1:]]

    def on(name, dtype, rate):
        with mock.patch.object(library, "_instruction_set", library.SUPPORTED_SETS.index(name)):
            return rate(models[dtype])

    rates = {"decode": lambda m: 1e3 / step_ms(m, ids, 64), "prefill": lambda m: 512e3 / prefill_ms(m, ids)}
    for phase, rate in rates.items():
        compare(f"{phase} tokens/s", {", ".join(pair): partial(on, *pair, rate) for pair in pairs})


def reserved():
    """How the time of a decode step depends on the cache's capacity."""
    for implementation in ("flash_attention_2", "sdpa"):
        model = AutoModelForCausalLM.from_pretrained(SMOL, attn_implementation=implementation)

        def run(slots, model=model):
            return step_ms(model, random_ids(1, 16), 48, cache=StaticCache(model.config, max_cache_len=slots))

        compare("ms/token", {f"{implementation}, {n} slots": lambda n=n, run=run: run(n) for n in (64, 8192)})


def window():
    """How the time of a decode step depends on the context, with SmolLM2's shape and a window of 512 in every layer."""
    values = {**AutoConfig.from_pretrained(SMOL).to_dict(), "model_type": "mistral", "sliding_window": 512}
    model = AutoModelForCausalLM.from_config(MistralConfig(**values))
    caches = {length: StaticCache(model.config, max_cache_len=8192) for length in (512, 2048, 8000)}
    compare(
        "ms/token",
        {f"context {n}": lambda n=n: step_ms(model, random_ids(1, n), 48, cache=caches[n]) for n in caches},
    )


def trimmed():
    """`trim_windows` at Mistral-7B-v0.1's window, context and head size, with two of its layers, a quarter as wide."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = MistralConfig(**sizes, vocab_size=512, num_hidden_layers=2, sliding_window=4096)
    model, ids, settings = AutoModelForCausalLM.from_config(config, dtype="bfloat16"), random_ids(1, 5100) % 512, {}
    window_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * 4096 * config.head_dim * 2
    for trim_windows in (False, True):
        cache = StaticCache(config, max_cache_len=32768, trim_windows=trim_windows)
        model.generate(ids, max_new_tokens=1, cache=cache)
        size = sum(buffer.nbytes for buffer in cache.buffers())
        print(f"  {trim_windows=}: {size / 2**20:.1f} MiB, {size / window_bytes:.2f}x the window's keys and values")
        # The window moves once in these 64 steps, which is twelve times as often as in a long answer.
        settings[f"{trim_windows=}"] = lambda cache=cache: step_ms(model, ids, 64, cache=copy.deepcopy(cache))
    compare("ms/token", settings, repeats=15)


def ragged():
    """Prefill of a batch of unequal prompts, against the same prompts one by one with no padding."""
    model, lengths = AutoModelForCausalLM.from_pretrained(SMOL), torch.tensor([16, 32, 48, 64, 96, 128, 256, 640])
    ids, mask = random_ids(8, 640), torch.arange(640).flip(0) < lengths[:, None]
    settings = {
        "one by one": lambda: sum(prefill_ms(model, row[None, -n:]) for row, n in zip(ids, lengths, strict=True)),
        "8 equal rows, as many tokens": lambda: prefill_ms(model, ids[:, :160]),
        "padded batch": lambda: prefill_ms(model, ids, attention_mask=mask),
    }
    compare("ms", settings)


def finished():
    """A batch of 16 in which 15 rows stop at their second token, against one row. Each answer has up to 64 tokens."""
    model = AutoModelForCausalLM.from_pretrained(SMOL)

    def call_ms(rows):
        def all_but_the_first(ids, _):
            return (torch.arange(rows) > 0) & (ids.shape[1] >= 4)

        start = time.perf_counter()
        model.generate(random_ids(rows, 2), min_new_tokens=64, max_new_tokens=64, stopping_criteria=[all_but_the_first])
        return 1e3 * (time.perf_counter() - start)

    compare("ms", {"one row": partial(call_ms, 1), "16 rows, of which 15 stop": partial(call_ms, 16)})


def fork():
    """llama.py copied out of the package, with and without its `replayable` line."""
    text = Path(fa_models.llama.__file__).read_text().replace("from .", "from fa_models.")
    models = {"built in": AutoModelForCausalLM.from_pretrained(SMOL)}
    for name, source in (("copy", text), ("copy, undeclared", text.replace("\nreplayable(", "\n# ("))):
        sys.modules[name] = module = types.ModuleType(name)
        exec(source, vars(module))
        models[name] = module.LlamaForCausalLM.from_pretrained(SMOL)
    compare("ms/token", {name: partial(step_ms, model, random_ids(1, 32), 48) for name, model in models.items()})


def lora():
    """An unmerged LoRA of rank 16 on every projection, after a 32-token prompt. peft keeps its weights in float32."""
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=".*_proj", r=16, lora_alpha=32, lora_dropout=0.05)
    wrapped = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(SMOL), config).eval()
    with tempfile.TemporaryDirectory() as folder:
        wrapped.save_pretrained(folder, save_embedding_layers=False)
        loaded = AutoModelForCausalLM.from_pretrained(folder)
    models = {"plain": AutoModelForCausalLM.from_pretrained(SMOL), "loaded directly": loaded, "peft": wrapped}

    def rate(model):
        return 1e3 / step_ms(model, random_ids(1, 32), 128)

    compare("tokens/s", {name: partial(rate, model) for name, model in models.items()}, repeats=5)


def engine():
    """16 prompts of 16 tokens with answers of 4 to 64: eight at a time through the engine, and in padded batches."""
    model, ids = AutoModelForCausalLM.from_pretrained(SMOL), random_ids(16, 16)
    lengths = 4 + 4 * torch.randperm(16, generator=torch.Generator().manual_seed(0))

    def through_the_engine():
        engine = Engine(model, max_sequences=8, max_cache_len=80)
        for prompt, length in zip(ids, lengths.tolist(), strict=True):
            engine.add(prompt, min_new_tokens=length, max_new_tokens=length)
        while engine.is_busy:
            engine.step()

    def in_batches(size):
        for prompts, limits in zip(ids.split(size), lengths.split(size), strict=True):
            criteria = [lambda so_far, _, limits=limits: so_far.shape[1] - 16 >= limits]
            model.generate(prompts, min_new_tokens=64, max_new_tokens=64, stopping_criteria=criteria)

    def rate(run):
        start = time.perf_counter()
        run()
        return int(lengths.sum()) / (time.perf_counter() - start)

    runs = {"one by one": partial(in_batches, 1), "two batches": partial(in_batches, 8), "engine": through_the_engine}
    compare("tokens/s", {name: partial(rate, run) for name, run in runs.items()}, repeats=3)


def lookup():
    """Prompt lookup on a passage that is repeated with a small edit, and on a question with nothing to copy."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL), AutoTokenizer.from_pretrained(SMOL)
    for request in (f"Repeat this passage exactly, but change 1874 to 1875:\n\n{PASSAGE}", "Why is the sky blue?"):
        chat = [{"role": "user", "content": request}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        print(" ", repr(tokenizer.decode(model.generate(ids, max_new_tokens=110)[0, ids.shape[1] :])))

        def rate(guesses, ids=ids):
            return 1e3 / step_ms(model, ids, 110, prompt_lookup_num_tokens=guesses)

        compare("tokens/s", {f"{n} guesses": lambda n=n, rate=rate: rate(n) for n in (0, 2, 5, 10)})


def sampling():
    """The time that sampling from 256,000 tokens adds to a step. The model is tiny, so that this time stands out."""
    config = Gemma2Config(num_hidden_layers=1, hidden_size=32, intermediate_size=32, initializer_range=0.5)
    model, ids = AutoModelForCausalLM.from_config(config, dtype="bfloat16"), random_ids(1, 8)
    settings = {"greedy": {}, "sampled": {"do_sample": True, "top_k": 50, "top_p": 0.9, "temperature": 0.7}}
    compare("ms/token", {name: lambda name=name: step_ms(model, ids, 64, **settings[name]) for name in settings})


def cap():
    """The cost of the soft-caps in prefill: two of gemma-2-2b's layers, with random weights."""

    def one_pair_of_layers(cap):
        config = Gemma2Config(num_hidden_layers=2, attn_logit_softcapping=cap, final_logit_softcapping=cap)
        short = AutoModelForCausalLM.from_config(config, dtype="bfloat16")
        return lambda: prefill_ms(short, random_ids(1, 4096))

    compare("ms", {"prefill of 4096, cap off": one_pair_of_layers(None), "cap on": one_pair_of_layers(50.0)}, repeats=3)


def memory():
    """Peak memory of a prefill beyond the weights and the cache, each in a new process. Four of SmolLM2's layers."""
    for implementation in ("flash_attention_2", "sdpa"):
        for length in (2000, 20000):
            subprocess.run([sys.executable, __file__, "--one-prefill", implementation, str(length)], check=True)


def one_prefill(implementation, length):
    config = AutoConfig.from_pretrained(SMOL, num_hidden_layers=4)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
    cache = StaticCache(config, max_batch_size=1, max_cache_len=length, device="cpu", dtype=model.dtype)
    model.generate(random_ids(1, 2), max_new_tokens=1, cache=cache)
    before = peak_resident_bytes()
    prefill_ms(model, random_ids(1, length), cache=cache)
    print(f"  {implementation}, {length} tokens: {(peak_resident_bytes() - before) / 2**20:.0f} MiB")


CHECKS = {
    check.__name__: check
    for check in (
        kernels,
        reserved,
        window,
        trimmed,
        ragged,
        finished,
        fork,
        lora,
        engine,
        lookup,
        sampling,
        cap,
        memory,
    )
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--one-prefill"]:
        one_prefill(sys.argv[2], int(sys.argv[3]))
    else:
        for name in sys.argv[1:] or CHECKS:
            print(f"{name}: {CHECKS[name].__doc__}")
            CHECKS[name]()
