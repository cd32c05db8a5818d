"""Takes tensors and media from the caller, without waiting for a device."""
