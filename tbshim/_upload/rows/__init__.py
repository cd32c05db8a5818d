"""Turns batches of points into stamped rows. Nothing here touches a file or the network."""
