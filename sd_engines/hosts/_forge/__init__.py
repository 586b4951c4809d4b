"""Forge, reForge and Forge Neo."""
