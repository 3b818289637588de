"""One module per way of running a device in tests. `install` returns the device's name."""
