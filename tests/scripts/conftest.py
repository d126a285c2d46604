import pytest
import torch
import transformers

from fa_models.scripts.main import main
from tests.text.vocabularies import byte_level, save


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """A tiny random Llama that writes only letters, and never stops by itself."""
    tokenizer = byte_level()
    folder = save(tmp_path_factory.mktemp("mon modèle"), tokenizer)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=4096,
        initializer_range=0.3,
        bos_token_id=tokenizer.token_to_id("<s>"),
        eos_token_id=tokenizer.token_to_id("</s>"),
    )
    model = transformers.LlamaForCausalLM(config)
    others = [index for token, index in tokenizer.get_vocab().items() if not (token.isascii() and token.isalpha())]
    model.lm_head.weight.data[others] = 0
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def expected(checkpoint):
    """transformers' greedy answer to a chat, or its continuation of a string."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    generator = transformers.pipeline("text-generation", model, tokenizer=tokenizer, do_sample=False, device="cpu")

    def answer(prompt, max_new_tokens=6, **options):
        return generator(prompt, max_new_tokens=max_new_tokens, return_full_text=False, **options)[0]["generated_text"]

    return answer


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and gives (status, stdout, stderr)."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
