"""What the WebUIs and ComfyUI share, because their models descend from Stable Diffusion's `ldm` package."""
