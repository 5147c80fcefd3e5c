import pytest

import cfxlib


@pytest.fixture(scope="session")
def painter():
    return cfxlib.load_diffusion("toybirds", "cpu")
