import functools
import hashlib
import http.server
import os
import threading
import zipfile
from unittest import mock

import pytest

from common.errors import UserError
from common.pretrained import packages

NAME = "shipped-1.0-py3-none-any.whl"


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A wheel's address and checksum. pip finds it in a folder, and anything else on a local server."""
    with zipfile.ZipFile(tmp_path / NAME, "w") as wheel:
        metadata = "Metadata-Version: 2.1\nName: shipped\nVersion: 1.0\nRequires-Dist: absent\n"
        wheel.writestr("shipped-1.0.dist-info/METADATA", metadata)
        wheel.writestr("shipped-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    settings = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "no_proxy": "127.0.0.1"}
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("ANYSTEP_CACHE", str(tmp_path / "cache"))
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, mock.patch.dict(os.environ, settings):
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield (
            f"http://127.0.0.1:{server.server_port}/{NAME}",
            hashlib.sha256((tmp_path / NAME).read_bytes()).hexdigest(),
        )
        server.shutdown()


@pytest.mark.parametrize("has_pip", [True, False])
def test_a_wheel_is_fetched_once_and_a_failure_says_what_to_do(published, tmp_path, monkeypatch, has_pip):
    monkeypatch.setattr(packages, "find_spec", lambda name: has_pip)
    with pytest.raises(UserError, match="fails its checksum"):
        packages.wheel(published[0], "0" * 64)
    path = packages.wheel(*published)
    (tmp_path / NAME).unlink()
    assert packages.wheel(*published) == path and list(path.parent.iterdir()) == [path]
    path.write_bytes(b"damaged")
    with pytest.raises(UserError, match=rf"\ACannot download {NAME}.*--no-deps shipped==1.0.*downloads.\Z"):
        packages.wheel(*published)
