"""Small tokenizer folders, laid out as each family's real ones are."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = ["the cat sat on the mat", "hello world, hello there", "a b c user assistant system", "  one\ntwo  three"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def _adding(bos, tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )
    return tokenizer


def byte_level():
    """As Llama-3's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return _adding("<s>", tokenizer)


def sentencepiece(specials=("<unk>", "<s>", "</s>"), prefix=True, normalized=False):
    """As Llama-2's, whose normaliser puts a ▁ before each stretch of text; without `prefix`, as Gemma's."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=60, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefix)
    tokenizer.add_special_tokens([AddedToken(token, normalized=normalized, special=True) for token in specials])
    return _adding(specials[1], tokenizer)


def gemma():
    return sentencepiece(("<unk>", "<bos>", "<eos>", "<pad>"), prefix=False)


def save(folder, tokenizer, model_type="llama", files=None, **settings):
    """Writes the folder. `files` maps further file names to their text or JSON."""
    bos, eos = ("<bos>", "<eos>") if model_type == "gemma2" else ("<s>", "</s>")
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    files = {
        "tokenizer.json": tokenizer.to_str(pretty=True),
        "tokenizer_config.json": defaults | {"chat_template": TEMPLATE} | settings,
        "config.json": {"model_type": model_type},
    } | (files or {})
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (folder / name).write_text(text, encoding="utf-8")
    return folder
