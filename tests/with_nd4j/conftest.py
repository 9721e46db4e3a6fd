import pytest

from tests.support.nd4j_driver import Driver


@pytest.fixture(scope="session")
def nd4j():
    driver = Driver()
    yield driver
    driver.close()
