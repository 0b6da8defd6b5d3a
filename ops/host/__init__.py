"""The one door to what is private to ComfyUI and DynamicVRAM. `contract` checks at start-up all that it uses."""
