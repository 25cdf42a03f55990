"""The functions of `gg.ops` that load on first use. Each is a short definition in the basic ones."""
