"""TensorBoard's event files: writing them, and reading points out of them."""
