"""Installed trees and packages, with nothing left of what they were built from."""

import os
import shutil
from pathlib import Path

import pytest
from conftest import BUILD, ROOT, run
from installed import check_installed


@pytest.fixture
def checkout(tmp_path):
    """A clone of the last commit. ONNXC_CLONE fixes its path, so that the compiler cache helps."""
    directory = Path(os.environ.get("ONNXC_CLONE", tmp_path / "checkout"))
    run("git", "clone", ROOT.as_uri(), directory)
    yield directory
    shutil.rmtree(directory, ignore_errors=True)


def test_installed_tree_can_move(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    check_installed(prefix, tmp_path / "project")
    shutil.rmtree(prefix)


@pytest.mark.install
def test_install_from_git_url(checkout, tmp_path):
    run(checkout / "tools/dev", "install", tmp_path / "prefix")
    shutil.rmtree(checkout)
    check_installed(tmp_path / "prefix", tmp_path / "project")


@pytest.mark.install
def test_install_from_conda_package(checkout, tmp_path):
    run(checkout / "tools/dev", "package", tmp_path / "built")
    channel = shutil.copytree(tmp_path / "built", tmp_path / "channel", ignore=local_channel_flags)
    for directory in (checkout, tmp_path / "built"):
        shutil.rmtree(directory)
    (tmp_path / "wanted.yml").write_text(
        f"channels: ['{channel.as_uri()}', conda-forge, nodefaults]\ndependencies: [onnxc]\n"
    )
    run(ROOT / "tools/dev", "environment", tmp_path / "wanted.yml", tmp_path / "prefix")
    check_installed(tmp_path / "prefix", tmp_path / "project")


def local_channel_flags(directory, names):
    return [name for name in names if name in ("bld", "src_cache", "test")]
