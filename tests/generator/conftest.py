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
    """A copy of the headers, without their _v9 twins, that a test may change."""
    return shutil.copytree(installed_headers, tmp_path / "include", ignore=shutil.ignore_patterns("*_v9.h"))


@pytest.fixture(scope="session")
def bindings(installed_headers):
    from cudnn_cy._codegen import overrides
    from cudnn_cy._codegen.bindings import bind
    from cudnn_cy._codegen.headers import read_headers
    from cudnn_cy._codegen.parse import parse

    return bind(parse(read_headers(installed_headers)), overrides.load())


@pytest.fixture
def command(capfd):
    """Runs cudnn-cy; gives its exit status, its output and its messages."""
    from cudnn_cy._cli import main

    def run(*arguments):
        return main(list(map(str, arguments))), *capfd.readouterr()

    return run


@pytest.fixture
def generate(command):
    """Runs `generate`; gives its exit status and all that it printed."""

    def run(*arguments):
        status, output, messages = command("generate", *arguments)
        return status, output + messages

    return run


def pytest_ignore_collect(collection_path):
    """That module imports the parser, and with it libclang."""
    return (collection_path.name == "test_headers.py" and not importlib.util.find_spec("clang")) or None
