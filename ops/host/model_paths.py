"""ComfyUI's table of model folders, where `folder_paths` has no function for what we need. Imports no torch."""

from collections.abc import Iterable

import folder_paths


def directories_of(folder: str) -> list[str]:
    """Empty if nothing has registered that folder's name."""
    if folder not in folder_paths.folder_names_and_paths:
        return []
    return list(folder_paths.get_folder_paths(folder_name=folder))


def add_extensions(folder: str, extensions: Iterable[str]) -> None:
    _, listed_extensions = folder_paths.folder_names_and_paths[folder]
    listed_extensions.update(extensions)


def register_view(view: str, folder: str, extensions: Iterable[str]) -> None:
    """Makes `view` a second name for the directories of `folder`, under which other kinds of file are listed."""
    table = folder_paths.folder_names_and_paths
    directories, _ = table[folder]
    if view in table and table[view][0] is directories:
        return
    table[view] = directories, set(extensions)  # the same list, so a directory that is added later is in both
    folder_paths.filename_list_cache.pop(view, None)
