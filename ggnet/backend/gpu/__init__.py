"""Vulkan's devices."""
