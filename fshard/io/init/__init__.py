"""Where the values of a meta model come from: safetensors files, and initialisation."""
