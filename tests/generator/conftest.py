import importlib.util
import shutil

import pytest


def pytest_runtest_setup():
    if not importlib.util.find_spec("clang"):
        pytest.skip("needs libclang")


@pytest.fixture(scope="session")
def installed_headers():
    from cudnn_cy._codegen.headers import find_headers

    return find_headers()


@pytest.fixture
def headers(installed_headers, tmp_path):
    """A copy of the headers that a test may change."""
    return shutil.copytree(installed_headers, tmp_path / "include")


@pytest.fixture(scope="session")
def bindings(installed_headers):
    from cudnn_cy._codegen import overrides
    from cudnn_cy._codegen.bindings import bind
    from cudnn_cy._codegen.parse import parse

    return bind(parse(installed_headers), overrides.load())


@pytest.fixture
def generate(capsys):
    """Runs the command; gives its exit status and all that it printed."""
    from cudnn_cy._cli import main

    def run(*arguments):
        status = main(["generate", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run
