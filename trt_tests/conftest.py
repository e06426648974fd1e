"""Loads the plugin where no entry point does: under Bazel, and in a checkout that is not installed."""

import pytest


# `pytest_plugins` would be an error here whenever pytest reaches this folder only during collection.
def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.import_plugin("treadle_qualify")
