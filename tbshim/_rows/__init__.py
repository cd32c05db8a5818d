"""Turns batches of points into W&B rows. Nothing here touches a file or the network."""
