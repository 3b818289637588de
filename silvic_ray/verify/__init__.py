"""The reference that every device must equal, and the tests and samples that compare them."""
