"""One model on several devices, on torch.distributed. The ComfyUI process is rank 0."""
