"""Reading, rewriting, quantizing and writing TFLite graphs. Nothing here knows Keras."""
