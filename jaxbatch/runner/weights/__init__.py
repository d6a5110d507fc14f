"""The weights on the devices: placing, replacing and offloading them."""
