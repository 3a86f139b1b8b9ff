"""torch modules on quantized weights."""
