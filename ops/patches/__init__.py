"""LoRAs and other patches on a packed weight: whether they fit, and how they run without changing it."""
