"""Finds a published model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import itertools
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from common.errors import UserError, require
from common.storage.files import read_object

Config = Mapping[str, Any]  # a publisher's config.json
LONGEST_TIMEOUT = 2_000_000  # seconds; with a longer one, any connection that has to wait overflows epoll


def fetch(name_or_folder: str, *file_names: str) -> epath.Path:
    """The path of the first of these files that a model has."""
    if path := find(name_or_folder, *file_names):
        return path
    folder, wanted = epath.Path(name_or_folder).expanduser(), " or ".join(file_names)
    require(not folder.is_dir(), f"There is no {wanted} in {folder}. Name the folder that holds it.")
    raise UserError(f"{name_or_folder} on the Hugging Face Hub has no {wanted}. Check the name, or give a folder.")


def find(name_or_folder: str, *file_names: str) -> epath.Path | None:
    """The same, or None. A Hub file is downloaded once, and then never looked up again."""
    folder = epath.Path(name_or_folder).expanduser()
    if folder.is_dir():
        return next((folder / file for file in file_names if (folder / file).exists()), None)
    fix = "Give a model's folder, or its Hub name as owner/model."
    require(is_name(name_or_folder), f"There is no folder {name_or_folder}. {fix}")
    from huggingface_hub import constants, try_to_load_from_cache

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_TIMEOUT)
    # A path, None, or a mark that the Hub has no such file
    known = {file: try_to_load_from_cache(name_or_folder, file) for file in file_names}
    downloads = (_download(name_or_folder, file) for file in file_names if known[file] is None)
    return next((epath.Path(x) for x in itertools.chain(known.values(), downloads) if isinstance(x, str)), None)


def is_name(text: str) -> bool:
    """`models/vea` has the form of a Hub name, but beside a folder `models` it is a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)) and not epath.Path(text).parent.is_dir()


def _download(name: str, file_name: str) -> str | None:
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    try:
        # Without a network this fails at once, whereas the download would keep retrying.
        with contextlib.suppress(errors.EntryNotFoundError):  # which the download notes in the cache
            hub.get_hf_file_metadata(hub.hf_hub_url(name, file_name), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return hub.hf_hub_download(name, file_name)
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        fix = "Accept its licence on its Hub page and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.EntryNotFoundError, errors.HFValidationError):
        fix = "Check the name (a private model needs `hf auth login`)"
    except Exception as error:  # the HTTP library, and so its exceptions, vary with huggingface_hub's version
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404:
            return None  # a mirror does not say what is missing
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
