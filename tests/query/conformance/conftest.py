import pytest
from simulated_twins import simulated_twins


@pytest.fixture(scope="module")
def module_twins():
    with simulated_twins() as pair:
        yield pair


@pytest.fixture
def twins(module_twins):
    """With no tables. Dropping them is quicker than starting another cluster."""
    yield module_twins
    module_twins.drop_everything()
