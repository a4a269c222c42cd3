from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import errors

from common.errors import UserError
from common.pretrained import hub


def test_a_folder_gives_its_own_file_or_names_the_missing_one(tmp_path):
    (tmp_path / "config.json").write_text('{"a": 1}')
    assert hub.read_config(str(tmp_path)) == {"a": 1}
    with pytest.raises(UserError, match="no model.safetensors in"):
        hub.fetch(str(tmp_path), "model.safetensors")


def test_a_damaged_config_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"a"')
    with pytest.raises(UserError, match="config.json is missing or damaged"):
        hub.read_config(str(tmp_path))


@pytest.mark.parametrize("path", ["models/vea", "./vea", "../vea", "/no/vea", "~/vea", "a/b/c", "vea"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(path, tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="There is no folder"):
        hub.fetch(path, "config.json")


def test_offline_a_downloaded_file_is_found_and_another_is_refused_in_one_line(monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no\nnetwork")

    hub.fetch("facebook/dinov2-small", "config.json")
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args: pytest.fail("This would keep retrying."))
    assert hub.read_config("facebook/dinov2-small")["hidden_size"] == 384
    with pytest.raises(UserError, match=r"\ACannot get config.json of nobody/nothing .*connection.*\Z"):
        hub.fetch("nobody/nothing", "config.json")


def test_the_first_file_that_the_hub_has_is_taken(monkeypatch):
    def download(name, file):
        if file != "unet/config.json":
            raise errors.RemoteEntryNotFoundError(file, response=mock.MagicMock())
        return f"/cache/{file}"

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *args, **kwargs: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert str(hub.fetch("nobody/nothing", "config.json", "unet/config.json")) == "/cache/unet/config.json"
    assert hub.find("nobody/nothing", "model_index.json") is None


def test_an_endless_timeout_is_cut_to_what_a_socket_can_wait(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    hub.fetch("facebook/dinov2-small", "config.json")
    assert 1000 * huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT < 2**31
