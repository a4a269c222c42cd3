"""Finds a published model's files, in a folder or on the Hugging Face Hub."""

import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from common.errors import UserError, require
from common.storage.files import read_object

Config = Mapping[str, Any]  # a publisher's config.json
LONGEST_TIMEOUT = 2_000_000  # seconds; with a longer one, any connection that has to wait overflows epoll


def fetch(name_or_folder: str, file_name: str) -> epath.Path:
    """The path of one file of a model. A Hub file is downloaded once, and then never looked up again."""
    folder = epath.Path(name_or_folder).expanduser()
    if folder.is_dir():
        require((folder / file_name).exists(), f"There is no {file_name} in {folder}. Name the folder that holds it.")
        return folder / file_name
    # "models/vea" has the form of a Hub name, but beside a folder "models" it is a mistyped path.
    on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name_or_folder) and not folder.parent.is_dir()
    require(on_hub, f"There is no folder {name_or_folder}. Give a model's folder, or its Hub name as owner/model.")
    return epath.Path(_download(name_or_folder, file_name))


def _download(name: str, file_name: str) -> str:
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT)
    try:
        if isinstance(cached := hub.try_to_load_from_cache(name, file_name), str):
            return cached
        # Without a network this fails at once, whereas the download would keep retrying.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file_name), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return hub.hf_hub_download(name, file_name)
    except errors.GatedRepoError:
        fix = "Accept its licence on its Hub page and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.EntryNotFoundError, errors.HFValidationError):
        fix = "Check the name (a private model needs `hf auth login`)"
    except Exception as error:  # the HTTP library, and so its exceptions, vary with huggingface_hub's version
        fix = f"After this {type(error).__name__}, check the name, the connection and the disk"
    raise UserError(f"Cannot get {file_name} of {name} from the Hugging Face Hub. {fix}, or give a folder with it.")


def read_config(name_or_folder: str) -> Config:
    return read_object(fetch(name_or_folder, "config.json"), "Download it again.")


def require_architecture(name: str, config: Config, kind: str, **settings: object) -> None:
    """Refuses another kind of model, or a variant that a port would compute wrongly. Absent settings pass."""
    found = config.get("_class_name") or config.get("model_type")
    require(found == kind, f"{name} is a model of kind {found}. Name one of kind {kind}.")
    for key, value in settings.items():
        require(config.get(key, value) == value, f"{name} has {key}={config.get(key)!r}. Name a model with {value!r}.")
