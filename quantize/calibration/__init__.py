"""What a model's layers see while it runs: recorded, saved, and matched to the weights to quantize."""
