"""Block formats and the code that decodes, multiplies and encodes them. Nothing here knows ComfyUI."""
