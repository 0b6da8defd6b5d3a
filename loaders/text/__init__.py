"""Text encoders: llama.cpp's names and conventions, vision towers and tokenizers."""
