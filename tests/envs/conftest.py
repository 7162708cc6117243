from tests.maniskill.conftest import make, make_many, make_one  # noqa: F401
