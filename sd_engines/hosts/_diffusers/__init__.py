"""Puts a diffusers pipeline's models on engines."""
