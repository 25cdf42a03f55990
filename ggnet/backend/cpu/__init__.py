"""The tuned path: ggnet's own kernels, and the forms that ops take for them."""
