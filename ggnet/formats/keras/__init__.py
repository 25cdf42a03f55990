"""Reading the files that Keras 3 saves, without Keras. docs/keras.md says what carries over."""
