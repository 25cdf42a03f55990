"""C99: `flattening` lists the calls, `frames` or `whole` orders them, and `loops` writes their graphs."""
