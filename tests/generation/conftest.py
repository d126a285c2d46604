import pytest

from fa_models import AutoModelForCausalLM
from tests import tiny


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_pretrained(tiny.checkpoint("llama"))


@pytest.fixture
def count_fed():
    """count_fed(model) is a list that receives the width of each chunk that the model is given."""

    def watch(model):
        widths = []
        model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[1]))
        return widths

    return watch
