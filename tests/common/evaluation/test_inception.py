"""The published weights are not used here: the port is held to torch-fidelity's network on random ones."""

import dataclasses
import functools
import hashlib
import http.server
import threading
from unittest import mock

import numpy as np
import pytest
import torch

from common.errors import UserError
from common.evaluation import features, inception


def torch_network(fidelity):
    module = fidelity.feature_extractor_inceptionv3
    torch.manual_seed(0)
    with mock.patch("torch.load"), mock.patch("torch.nn.Module.load_state_dict"):
        network = module.FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], "no file")
    for layer in network.modules():
        if isinstance(layer, module.BasicConv2d):  # scaled so that the image still matters at the last layer
            torch.nn.init.kaiming_normal_(layer.conv.weight)
            layer.bn.weight.uniform_(0.8, 1.2), layer.bn.running_var.uniform_(0.8, 1.2)
            layer.bn.bias.normal_(0, 0.05), layer.bn.running_mean.normal_(0, 0.05)
    return network


@pytest.mark.parametrize("shape", [(48, 320, 3), (28, 28, 1)])
def test_outputs_match_torch_fidelity(fidelity, noise, tmp_path, shape):
    theirs, spatial = torch_network(fidelity), []
    theirs.Mixed_6d.branch1x1.register_forward_hook(lambda *call: spatial.append(call[-1][:, :7].permute(0, 2, 3, 1)))
    torch.save(theirs.state_dict(), tmp_path / "weights.pth")
    images = noise(2, *shape) // np.array([1, 3], np.uint8).reshape(2, 1, 1, 1)
    pooled, logits = theirs(torch.tensor(images).permute(0, 3, 1, 2).expand(-1, 3, -1, -1))
    assert (pooled[0] - pooled[1]).abs().max() > 0.1 * pooled.max()

    ours = dataclasses.replace(features.inception(str(tmp_path / "weights.pth")), device_batch=2)
    (outputs,) = ours.embed(images)
    for name, expected in {"features": pooled, "logits": logits, "spatial": spatial[0].reshape(2, 2023)}.items():
        np.testing.assert_allclose(outputs[name], expected.numpy(), atol=1e-4 * expected.abs().max().item())


def test_other_weights_are_refused(tmp_path):
    torch.save({"fc.weight": torch.zeros(2, 2)}, tmp_path / "other.pth")
    with pytest.raises(UserError, match="lack tensor Conv2d_1a_3x3"):
        inception.load(str(tmp_path / "other.pth"))


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "weights.pth").write_bytes(b"weights")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_a_download_is_checked_and_kept(server, tmp_path):
    download = functools.partial(inception.download, f"{server}/weights.pth", hashlib.sha256(b"weights").hexdigest())
    download().write_bytes(b"damaged")
    assert download().read_bytes() == b"weights"
    (tmp_path / "weights.pth").unlink()
    assert download().read_bytes() == b"weights"


@pytest.mark.parametrize(
    "name, message", [("weights.pth", "fails its checksum"), ("absent.pth", "404.*weights='FILE'")]
)
def test_a_failed_download_leaves_nothing(server, cache, name, message):
    with pytest.raises(UserError, match=message):
        inception.download(f"{server}/{name}", "0" * 64)
    assert not [path for path in cache.rglob("*") if path.is_file()]
