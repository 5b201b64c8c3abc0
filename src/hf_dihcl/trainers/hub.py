"""Keep scores and reports out of Hub uploads, without touching the files."""

import glob
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

from hf_dihcl.checkpoint.marks import REPORT_FILE, identify_private_file

logger = logging.getLogger("hf_dihcl")
# A run's source record holds the user's paths, so it is never uploaded, from any subdirectory.
SOURCE_RECORD_PATTERN = "*_dihcl_sources.json*"


def select_files_to_upload(directory: Path, ignore_patterns: list[str], public_run_id: str | None) -> list[str]:
    """Return the relative paths of the files to upload from `directory`.

    Args:
        directory: The directory to upload.
        ignore_patterns: Trainer's own patterns. They do not apply to a public report under its default name.
        public_run_id: The run whose scores and reports may be uploaded, or None for no run.
    """
    names = sorted(path.relative_to(directory).as_posix() for path in directory.glob("**/*") if path.is_file())
    ignore_patterns = [*ignore_patterns, *DEFAULT_IGNORE_PATTERNS, SOURCE_RECORD_PATTERN]
    candidates = set(filter_repo_objects(names, ignore_patterns=ignore_patterns))
    selected_names = []
    for name in names:
        if name not in candidates and name != REPORT_FILE:
            continue
        try:
            private_file = identify_private_file(directory / name)
        except FileNotFoundError:  # a temporary file of a concurrent save
            continue
        if private_file is None:
            if name in candidates:
                selected_names.append(name)
        elif public_run_id is not None and private_file.run_id == public_run_id:
            selected_names.append(name)
        else:
            logger.info(f"Not uploading {directory / name}, which holds scores or a report.")
    return selected_names


class FilteredHubClient:
    """Stands in for `HfApi` in Trainer's uploads, and restricts each to the files of `select_files_to_upload`.

    Args:
        client: Trainer's client. Its single background thread keeps the uploads in order.
        prepare_upload: Called with each directory before it is queued. Returns the `public_run_id`.
    """

    def __init__(self, client: HfApi, prepare_upload: Callable[[Path], str | None]) -> None:
        self._client, self._prepare_upload = client, prepare_upload

    def upload_folder(
        self, *, folder_path: str, ignore_patterns: list[str] | None = None, run_as_future: bool = False, **kwargs: Any
    ) -> Any:
        """Upload as `HfApi.upload_folder` does."""
        public_run_id = self._prepare_upload(Path(folder_path))

        def upload() -> Any:
            # An allow list, so that a file that is created after this scan is not uploaded unchecked.
            names = select_files_to_upload(Path(folder_path).expanduser(), ignore_patterns or [], public_run_id)
            return self._client.upload_folder(
                folder_path=folder_path, allow_patterns=[glob.escape(name) for name in names], **kwargs
            )

        return self._client.run_as_future(upload) if run_as_future else upload()
