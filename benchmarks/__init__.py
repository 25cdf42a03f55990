"""Speed and memory, always as ratios to a peer in the same run. Run: python -m benchmarks --help"""
