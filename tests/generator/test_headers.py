"""Headers as people have them give the committed bindings, and damaged ones an error that names the file."""

import os
import shutil

import pytest
from support.project import ROOT
from support.releases.invented_headers import append, edit, renumber, renumbered

from cudnn_cy._codegen.errors import GeneratorError
from cudnn_cy._codegen.headers import find_headers, read_headers
from cudnn_cy._codegen.parse import parse

ARCHIVE = "cudnn-linux-x86_64-9.29.0.40_cuda12-archive"
MULTIARCH = "usr/include/x86_64-linux-gnu"


@pytest.fixture
def is_current(generate):
    def check(folder):
        status, printed = generate("--headers", folder, "--out", ROOT / "generated", "--check")
        return status == 0 and "warning" not in printed

    return check


@pytest.fixture
def refusal(generate, tmp_path):
    def message(folder):
        status, printed = generate("--headers", folder, "--out", tmp_path / "out")
        assert status == 2
        assert not (tmp_path / "out").exists()
        return printed

    return message


@pytest.mark.parametrize(
    ("place", "given"),
    [
        (
            "site/nvidia/cudnn/include",
            ["site", "site/nvidia", "site/nvidia/cudnn", "site/nvidia/cudnn/include/cudnn.h"],
        ),
        ("venv/lib/python3.12/site-packages/nvidia/cudnn/include", ["venv"]),
        (f"downloads/{ARCHIVE}/include", ["downloads", f"downloads/{ARCHIVE}"]),
        ("cuda/targets/x86_64-linux/include", ["cuda"]),
        (MULTIARCH, [".", "usr", "usr/include"]),
    ],
)
def test_a_folder_above_the_headers(place, given, installed_headers, tmp_path):
    shutil.copytree(installed_headers, tmp_path / place)
    assert {find_headers(tmp_path / folder) for folder in given} == {tmp_path / place}


def test_a_conda_environment_with_other_headers_beside_them(is_current, headers):
    for name in ("stdint.h", "cuda_runtime_api.h", "cudnn_frontend.h"):
        (headers / name).write_text("#error not for the generator\n")
    (headers / "cudnn_ops_infer.h").write_text(renumbered((headers / "cudnn_ops.h").read_text(), "8.9.7"))
    assert is_current(headers.parent)


@pytest.mark.parametrize("links", ["none", "alternatives", "dangling"])
def test_debians_names_and_links(links, is_current, headers, tmp_path):
    root = tmp_path / "root"
    (root / MULTIARCH).mkdir(parents=True)
    (root / "alternatives").mkdir()
    for header in headers.iterdir():
        real = shutil.copy(header, root / MULTIARCH / f"{header.stem}_v9.h")
        if links != "none":
            (root / "usr/include" / header.name).symlink_to(root / "alternatives" / header.stem)
        if links == "alternatives":
            (root / "alternatives" / header.stem).symlink_to(real)
    assert is_current(root / "usr")


@pytest.mark.parametrize("name", ["Mes téléchargements (2) [neu]", os.fsdecode(b"caf\xe9")])
def test_spaces_and_accents_in_the_path(name, is_current, headers, tmp_path):
    assert is_current(headers.rename(tmp_path / name))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8", "\r"), ("utf-8-sig", "\n")])
def test_byte_order_marks_and_line_ends(encoding, newline, is_current, headers):
    for header in headers.iterdir():
        header.write_text(f"/* © é */\n{header.read_text()}", encoding=encoding, newline=newline)
    assert is_current(headers)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_header_in_another_encoding_is_named(encoding, refusal, headers):
    header = headers / "cudnn_ops.h"
    header.write_text(f"/* © é */\n{header.read_text()}", encoding=encoding, errors="replace")
    assert f"{header} is not UTF-8" in refusal(headers)


def test_every_truncation_names_the_file(headers):
    for name in read_headers(headers).files:
        whole = (headers / name).read_bytes()
        guard, end = whole.index(b"\n#"), whole.rindex(b"#endif")
        for length in [0, 1, 2, 500, *range(guard, guard + 60, 2), *range(guard, end, end // 7), end, end + 5]:
            (headers / name).write_bytes(whole[:length])
            with pytest.raises(GeneratorError, match=f"^{headers / name} is truncated"):
                parse(read_headers(headers))
        (headers / name).write_bytes(whole)


@pytest.mark.parametrize("character", ["é", "\N{NO-BREAK SPACE}", "\x1a"])
def test_a_stray_character_does_not_lose_a_constant(character, refusal, headers):
    (headers / "cudnn.h").write_text(f"/*\n*/\n#define CUDNN_X 1{character}\n{(headers / 'cudnn.h').read_text()}")
    assert f"cudnn.h:3: the stray character {character!a}" in refusal(headers)


def test_a_missing_header_is_named(refusal, headers):
    (headers / "cudnn_adv.h").unlink()
    assert f"{headers / 'cudnn_adv.h'} is missing" in refusal(headers)


@pytest.mark.parametrize("name", ["cudnn_version.h", "cudnn_graph.h", "cudnn_cnn.h"])
def test_a_header_of_another_release_is_named(name, refusal, headers):
    (headers / name).write_text(renumbered((headers / name).read_text(), "9.1.0"))
    assert f"{headers / name} is of 9.1.0, but 9.29.0 is that of" in refusal(headers)


def test_a_header_that_differs_from_its_twin_is_named(generate, headers, tmp_path):
    shutil.copy(headers / "cudnn_gnn_ops.h", headers / "cudnn_gnn_ops_v9.h")
    append(headers / "cudnn_gnn_ops.h", "#define CUDNN_GNN_LATER 1")
    assert "cudnn_gnn_ops.h differs from its twin" in generate("--headers", headers, "--out", tmp_path / "out")[1]


@pytest.mark.parametrize("version", ["8.9.7", "10.0.0"])
def test_another_major_version_is_refused_before_it_is_parsed(version, refusal, headers):
    renumber(headers, version)
    edit(headers / "cudnn.h", "cuda_runtime_api", "unheard_of")
    assert f"{headers} holds cuDNN {version}; only cuDNN 9 can be bound" in refusal(headers)


def test_two_releases_side_by_side_are_not_chosen_between(refusal, headers, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(headers, tmp_path / "both" / name / "include")
    assert f"give one of {tmp_path}/both/first/include, {tmp_path}/both/second/include" in refusal(tmp_path / "both")


def test_an_archive_must_be_unpacked(refusal, tmp_path):
    (tmp_path / "cudnn.tar.xz").touch()
    assert "unpack it first" in refusal(tmp_path / "cudnn.tar.xz")
