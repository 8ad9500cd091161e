import pytest
from rehearsals import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
