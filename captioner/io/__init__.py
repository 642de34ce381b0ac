"""Reading and writing of text, image and feature files. Nothing here imports JAX."""
