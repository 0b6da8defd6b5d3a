"""The thin layer between the kernels and ComfyUI: the layout, the modules that hold it, and patches."""
