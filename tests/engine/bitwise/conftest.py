import pytest
import torch

from tests.pair import Pair


@pytest.fixture(scope="module")
def on(pair, four):
    """Calls a function on 1 to 4 ranks."""
    three = Pair(3)

    def alone(function, *arguments, **keywords):
        return function(*arguments, **keywords)

    if torch.cuda.device_count() in (1, 2, 3):
        pytest.skip("four ranks need four GPUs")
    yield {1: alone, 2: pair, 3: three, 4: four}
    three.close()
