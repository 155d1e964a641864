import pytest
from support.compiling import counting


@pytest.fixture
def counts():
    with counting() as counted:
        yield counted


@pytest.fixture
def inductor():
    with counting(inductor=True) as counted:
        yield counted
