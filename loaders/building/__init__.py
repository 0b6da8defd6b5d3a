"""What happens between a file's tensors and the model that ComfyUI builds from them."""
