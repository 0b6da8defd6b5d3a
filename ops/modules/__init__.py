"""The layers that ComfyUI builds a model from, whose weights stay as their file holds them."""
