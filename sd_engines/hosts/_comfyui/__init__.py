"""The ComfyUI node."""
