"""Between the kernels and ComfyUI. The modules here are the tensor library, which needs no ComfyUI; the folders do."""
