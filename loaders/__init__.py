"""A file becomes something that ComfyUI can run."""
