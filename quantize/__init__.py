"""Makes quantized models: source -> plan -> encode -> stream to disk -> verify -> publish."""
