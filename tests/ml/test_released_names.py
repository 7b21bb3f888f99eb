"""The same check, where the modules that need torch can be imported too."""

from tests.unit.test_released_names import test_every_released_module_has_its_names_and_parameters  # noqa: F401
