"""The functions of `gg.ops.image`."""
