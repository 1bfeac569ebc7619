"""A linear method for each weight format."""
