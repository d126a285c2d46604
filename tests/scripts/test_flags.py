import subprocess
import sys

import pytest

import fa_models
from fa_models.modeling_common import weights
from fa_models.modeling_common.backends import selection
from fa_models.modeling_common.checkpoint import quantizing
from fa_models.modeling_common.export import quantization
from fa_models.modeling_common.kernels.gpu import card
from fa_models.modeling_common.rope import frequencies
from fa_models.scripts.flags import choices


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("--help", 0, "generate"),
        ("--version", 0, f"fa-models {fa_models.__version__}\n"),
        ("chat --help", 0, "/reset"),
        ("generate model hi --attn fast", 2, "flash_attention_2"),
        ("bench model --engines fa_models transformers:fast", 2, "transformers has no setting"),
    ],
)
def test_help_and_bad_flags_do_not_import_torch(arguments, status, text):
    command = [sys.executable, "-X", "importtime", "-m", "fa_models", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status and text in result.stdout + result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"torch", "numpy", "huggingface_hub"}


def test_the_choices_are_the_librarys():
    assert tuple(card.ARCHITECTURES) == choices.ARCHITECTURES
    assert quantization.SCHEMES == choices.EXPORT_SCHEMES
    assert selection.IMPLEMENTATIONS == choices.IMPLEMENTATIONS
    assert tuple(quantizing.CHOICES) == choices.QUANTIZE
    assert frequencies.TABLES == choices.ROPE_TABLES
    assert tuple(weights.FORMATS) == choices.WEIGHT_FORMATS
