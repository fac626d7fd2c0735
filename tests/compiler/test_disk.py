import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.project import run_python
from support.running import normal

import cudnn_cy as dnn
from cudnn_cy._cli import main
from cudnn_cy._compiler.caching import disk
from cudnn_cy._compiler.cudnn.faults import fusion


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDNN_CY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk, "_written_since_trim", None)
    return tmp_path / "cache"


def test_it_can_be_inspected_and_cleared(folder, capsys):
    disk.store(("a", "../b"), "kernel", "a label", b"content")
    (folder / "notes.txt").write_text("mine")
    assert (disk.load(("a", "../b")), disk.load(("a", "b"))) == (b"content", None)
    [entry] = dnn.cache.entries()
    assert (entry.kind, entry.label, entry.path.parent) == ("kernel", "a label", folder)
    assert main(["cache"]) == 0
    assert "a label" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data.replace(b"content", b"contenT"),
        lambda data: data.replace(b'"format": 1', b'"format": 2'),
        lambda data: b"",
        lambda data: b"[1]\n",
        lambda data: b"\xff\xfe" + data,
    ],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(damage):
    disk.store("key", "kernel", "", b"content")
    [entry] = disk.entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert disk.load("key") is None
    assert len(disk.entries()) == 1
    disk.store("key", "kernel", "", b"content")
    assert disk.load("key") == b"content"


def test_a_file_under_another_key_is_a_miss():
    disk.store("first", "kernel", "first", b"1")
    disk.store("second", "kernel", "second", b"2")
    paths = {entry.label: entry.path for entry in disk.entries()}
    paths["first"].replace(paths["second"])
    assert disk.load("second") is None


def test_a_folder_that_cannot_be_written_or_is_turned_off(folder, monkeypatch):
    folder.write_text("a file stands in its place")
    for setting in (str(folder), "off"):
        monkeypatch.setenv("CUDNN_CY_CACHE_DIR", setting)
        disk.store("key", "kernel", "", b"content")
        assert (disk.load("key"), disk.entries()) == (None, [])
    assert dnn.cache.directory() is None


def test_a_file_of_another_user_is_a_miss(monkeypatch):
    disk.store("key", "kernel", "", b"content")
    [entry] = disk.entries()
    if os.getuid() == 0:
        os.chown(entry.path, 1234, -1)
    else:
        monkeypatch.setattr(os, "getuid", lambda: entry.path.stat().st_uid + 1)
    assert disk.load("key") is None


def test_a_read_only_folder_is_only_read(folder):
    disk.store("old", "kernel", "", b"content")
    code = f"""
        import os
        from cudnn_cy._compiler.caching import disk
        os.chdir({str(folder)!r})
        if os.getuid() == 0:  # who could write anyway
            os.setuid(1234)
        disk.store("new", "kernel", "", b"content")
        print(disk.load("old"), disk.load("new"))
    """
    disk.entries()[0].path.chmod(0o444)
    folder.chmod(0o555)
    try:
        assert run_python(code, CUDNN_CY_CACHE_DIR=".") == "b'content' None"
    finally:
        folder.chmod(0o700)
    assert len(list(folder.iterdir())) == 1


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setenv("CUDNN_CY_CACHE_LIMIT", "4000")
    for key in range(10):
        disk.store(key, "kernel", str(key), bytes(1000))
        for age, entry in enumerate(disk.entries()):
            os.utime(entry.path, (1000 - age, 1000 - age))
        assert disk.load(0) is not None
        os.utime(next(entry.path for entry in disk.entries() if entry.label == "0"), (2000, 2000))
    assert sorted(entry.label for entry in disk.entries()) == ["0", "8", "9"]


def test_processes_share_it(folder):
    code = """
        from cudnn_cy._compiler.caching import disk
        for _ in range(100):
            disk.store("shared", "kernel", "", bytes([{}]) * 100_000)
            payload = disk.load("shared")
            assert len(payload) == 100_000 and len(set(payload)) == 1
        print("whole")
    """
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda number: run_python(code.format(number)), range(3))) == {"whole"}
    assert len(list(folder.iterdir())) == 1


@pytest.mark.gpu
def test_a_second_process_compiles_nothing_and_survives_damage():
    code = """
        import numpy as np, cudnn_cy as dnn
        from cudnn_cy._compiler.caching import disk
        stored, store = [], disk.store
        disk.store = lambda *entry: (stored.append(entry[1]), store(*entry))
        x = np.random.default_rng(0).integers(-3, 4, (32, 32), np.int8)
        y = dnn.fuse(lambda x: dnn.tanh(dnn.linear(x, x) * 0.01))(x)
        np.testing.assert_allclose(y, np.tanh(x.astype(int) @ x.T / 100), atol=1e-5)
        print(*sorted(set(stored)))
    """
    assert run_python(code) == "kernel plan verdict"
    assert run_python(code) == ""
    for entry in dnn.cache.entries():
        entry.path.write_bytes(entry.path.read_bytes()[:-100])
    assert run_python(code) == "kernel plan verdict"


@pytest.mark.gpu
def test_a_plan_outlives_the_caches():
    x = np.arange(-4, 4, dtype=np.float32)
    plan = dnn.fuse(dnn.relu).compile(x)
    dnn.cache.clear()
    assert np.array_equal(plan(x), np.maximum(x, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("has_notes", [True, False])
def test_a_stored_kernel_is_not_used_once_its_engine_is_known_to_be_wrong(has_notes, monkeypatch):
    """Until then it is, also from a record that lacks the engine's notes."""
    x, w = (normal(np.random.default_rng(0), (32, 32, n, n), "int8", "channels_last").spec() for n in (8, 3))

    def store(key, kind, label, payload, store=disk.store):
        if kind == "plan":
            stored.append({name: value for name, value in json.loads(payload).items() if has_notes or name != "notes"})
            store(key, kind, label, json.dumps(stored[-1]).encode())

    def engine():
        dnn.cache.clear(disk=False)
        steps = dnn.fuse(lambda x, w: dnn.sigmoid(dnn.conv2d(x, w) * 0.5)).compile(x, w).steps
        return next((step.engine_kind, step.engine) for step in steps if "conv" in step.operations)

    stored = []
    monkeypatch.setattr(disk, "store", store)
    first = engine()
    assert first == engine() == ("generic fusion", stored[0]["index"])
    assert len(stored) == 1
    found = dataclasses.replace(fusion.PIXEL_OFF, condition=lambda offer: offer.is_compiled and offer.has_tensor_cores)
    monkeypatch.setattr(fusion, "OF_ENGINES", [found])
    assert engine() != first
