import pytest
from support.project import ROOT, run_python


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.suffix != ".so"}


@pytest.mark.parametrize("seed", ["1", "2"])
def test_the_same_input_gives_the_committed_bytes(seed, headers, tmp_path):
    arguments = ["generate", "--headers", str(headers), "--out", str(tmp_path / "out")]
    run_python(f"from generator.cli import main; raise SystemExit(main({arguments}))", ROOT, PYTHONHASHSEED=seed)
    assert content(tmp_path / "out") == content(ROOT / "generated")


def test_check_finds_changed_missing_and_left_over_files(generate, tmp_path):
    out = tmp_path / "out"
    assert generate("--out", out, "--check")[0] == 1
    assert not out.exists()
    generate("--out", out)
    assert generate("--out", out, "--check")[0] == 0
    original = content(out)
    (out / "enums.py").write_bytes(original["enums.py"] + b"# edited\n")
    (out / "errors.py").rename(out / "_old.py")
    status, printed = generate("--out", out, "--check")
    assert status == 1
    assert "_old.py, enums.py, errors.py" in printed
    generate("--out", out)
    assert content(out) == original


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("mystery_t cudnnBroken(void);", "mystery_t"),
        ("#include <absent.h>", "absent.h"),
        ("int cudnnOpen(int a", "expected"),
    ],
)
def test_a_parse_error_names_its_place_and_keeps_the_old_output(line, complaint, generate, headers, tmp_path):
    out = tmp_path / "out"
    generate("--headers", headers, "--out", out)
    before = content(out)
    damaged = headers / "cudnn_cnn.h"
    damaged.write_text(f"\n\n{line};\n{damaged.read_text()}")
    status, printed = generate("--headers", headers, "--out", out)
    assert status == 2
    assert "cudnn_cnn.h:3" in printed
    assert complaint in printed
    assert content(out) == before


def test_a_folder_of_other_files_is_left_alone(generate, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    status, printed = generate("--out", tmp_path)
    assert status == 2
    assert "notes.txt" in printed
    assert content(tmp_path) == {"notes.txt": b"mine"}


def test_a_folder_without_headers_is_named(generate, tmp_path):
    status, printed = generate("--headers", tmp_path, "--out", tmp_path / "out")
    assert status == 2
    assert f"no cudnn.h in {tmp_path}" in printed


def test_an_undecided_pointer_is_flagged_with_the_line_that_settles_it(generate, headers, tmp_path):
    with (headers / "cudnn.h").open("a") as file:
        file.write("cudnnStatus_t cudnnInvented(const float *table);\n")
    status, printed = generate("--headers", headers, "--out", tmp_path / "out")
    assert status == 0
    assert '"cudnnInvented.table" = { role' in printed
    assert "cudnnInvented.table" in (tmp_path / "out/REPORT.md").read_text()
