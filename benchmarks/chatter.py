"""Keeps ComfyUI's chatter out of a benchmark's figures, but never our warning that a slower route is being timed."""

import logging


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return record.levelno > logging.WARNING or str(record.msg).startswith("Nibble")


def silence_comfyui() -> None:
    logging.root.addFilter(_is_worth_showing)
