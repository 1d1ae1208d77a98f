"""tools/dev on a machine with no package manager, against a local mock of its download server."""

import functools
import hashlib
import http.server
import shutil
import threading

import pytest
from conftest import ROOT, run

MICROMAMBA = b'#!/bin/sh\necho "$@" >> "$0.calls"\nmkdir -p "$5/conda-meta"\n'


@pytest.fixture
def dev(tmp_path):
    """Runs `tools/dev run true`, with `checksum` published beside the mock."""
    served, path = tmp_path / "served", tmp_path / "path"
    served.mkdir(), path.mkdir()
    for tool in "bash chmod cmp cp curl dirname mkdir mv rm sha256sum uname".split():
        (path / tool).symlink_to(shutil.which(tool))
    (served / "micromamba-linux-64").write_bytes(MICROMAMBA)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def dev(checksum, status):
        (served / "micromamba-linux-64.sha256").write_text(checksum + "\n")
        environment = {
            "PATH": str(path),
            "no_proxy": "127.0.0.1",
            "ONNXC_CACHE": str(tmp_path / "cache"),
            "ONNXC_MICROMAMBA_URL": f"http://127.0.0.1:{server.server_port}",
        }
        return run(ROOT / "tools/dev", "run", "true", env=environment, status=status)

    yield dev
    server.shutdown()


def test_fetches_micromamba_and_installs_toolchain_once(dev, tmp_path):
    for _ in range(2):
        dev(hashlib.sha256(MICROMAMBA).hexdigest(), status=0)
    calls = (tmp_path / "cache/micromamba.calls").read_text().splitlines()
    assert all(call.startswith("env create") for call in calls)
    files = [call.split()[-1] for call in calls]
    assert files == [str(ROOT / "environment.yml"), str(ROOT / "tools/environment.yml")]


def test_discards_download_that_fails_its_checksum(dev, tmp_path):
    assert "published checksum" in dev("0" * 64, status=1).stderr
    assert list((tmp_path / "cache").iterdir()) == []
