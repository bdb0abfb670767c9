import pytest

from tests.serving import support


@pytest.fixture(scope="session")
def lookup(tmp_path_factory):
    return support.write_lookup(tmp_path_factory.mktemp("lookup"))
