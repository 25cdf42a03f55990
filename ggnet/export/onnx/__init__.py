"""Models as ONNX files. It is a table of ops, and knows no layer."""
