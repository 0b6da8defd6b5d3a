"""ComfyUI's model folders, listed with the kinds of file that we read."""

from pathlib import Path

import folder_paths

from comfy_nibble.loaders.files import CONTAINERS


def _key(folder: str) -> str:
    """Our own name for the same list of directories. ComfyUI's set of extensions is shared, so it stays as it is."""
    key, directories = f"nibble_{folder}", folder_paths.folder_names_and_paths[folder][0]
    if folder_paths.folder_names_and_paths.get(key, (None,))[0] is not directories:
        folder_paths.folder_names_and_paths[key] = directories, set(CONTAINERS)
        folder_paths.filename_list_cache.pop(key, None)
    return key


def names(folder: str) -> list[str]:
    """`folder` is ComfyUI's name for it, such as "diffusion_models"."""
    return list(folder_paths.get_filename_list(_key(folder)))


def path(folder: str, name: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise(_key(folder), name))
