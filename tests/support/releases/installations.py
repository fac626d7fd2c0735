"""Installations of the real cuDNN, laid out in the ways that installers do and cheap to damage."""

import base64
import hashlib
import os
import shutil
from pathlib import Path

import pytest


def other_release():
    path = os.environ.get("CUDNN_CY_TEST_OTHER_LIBRARY")
    if not path:
        pytest.skip("CUDNN_CY_TEST_OTHER_LIBRARY does not name the libcudnn.so.9 of a second release")
    return Path(path)


def link_companions(folder, library):
    for path in Path(library.nvrtc).parent.glob("libnvrtc*.so.*"):
        (folder / path.name).symlink_to(path)
    (folder / f"libcublasLt.so.{library.cuda_major}").symlink_to(library.cublas_lt)


def linked(folder, library):
    """A whole installation, of links: cuDNN, cuBLASLt and NVRTC."""
    folder.mkdir(parents=True)
    for path in Path(library.path).parent.glob("libcudnn*.so.9"):
        (folder / path.name).symlink_to(path)
    link_companions(folder, library)
    return folder


def wheel(site, library, name="nvidia_cudnn_cu12"):
    """As pip leaves it. Only the small files are copies that the RECORD lists; the large ones are links."""
    folder = site / "nvidia/cudnn/lib"
    if not folder.exists():
        linked(folder, library)
    rows = []
    for file in (folder / "libcudnn.so.9", folder / "libcudnn_cnn.so.9"):
        replace(file, Path(library.path).with_name(file.name))
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest()).decode().rstrip("=")
        rows.append(f"{file.relative_to(site)},sha256={digest},{file.stat().st_size}\n")
    info = site / f"{name}-{library.version_text}.1.dist-info"
    info.mkdir()
    (info / "RECORD").write_text("".join(rows) + f"{info.name}/RECORD,,\n")
    return folder


def replace(file, source):
    file.unlink()  # first, or the copy would be written through the link
    shutil.copyfile(source, file)
