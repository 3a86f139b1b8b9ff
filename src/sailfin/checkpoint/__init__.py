"""Model folders: config files, stored tensor names, and streaming safetensors in and out."""
