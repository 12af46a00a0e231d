import pytest

from tests.tables.writers import Delta, Iceberg


@pytest.fixture(params=[Delta, Iceberg], ids=["delta", "iceberg"])
def table_class(request):
    return request.param
