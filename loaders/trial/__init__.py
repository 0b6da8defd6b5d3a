"""Trying the pack where it has landed: a small model, made on the spot, against ComfyUI's dense one."""
