"""Reading the files that Keras saves, without Keras. docs/keras-files.md says what carries over."""
